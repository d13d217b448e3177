"""Detectors that turn windows into findings."""
