"""The guard's rivals."""
