"""Combining a window over the ranks."""
