"""A run on disk: read, report and replay."""
