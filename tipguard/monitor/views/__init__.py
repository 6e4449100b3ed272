"""Replies and scans, as people see them: in a terminal or on a page."""
