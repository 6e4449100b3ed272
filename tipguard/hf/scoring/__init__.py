"""Reports for prompts and replies that already exist."""
