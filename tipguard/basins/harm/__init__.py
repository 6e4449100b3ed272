"""The harm basin, and the requests that it calibrates itself on."""
