"""Detectors that read a trainer's windows, one after another, and say in plain words what went wrong."""
