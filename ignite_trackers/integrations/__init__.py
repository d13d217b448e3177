"""Logging from other trainers. Each module imports its framework, and the package imports none of them."""
