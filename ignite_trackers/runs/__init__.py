"""Finds and reads stored runs, and replays or restores them."""
