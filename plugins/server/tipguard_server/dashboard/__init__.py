"""What the dashboard shows: an index of event logs, and the marks that people have given."""
