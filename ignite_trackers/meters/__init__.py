"""Meters for plain loops. Users pickle them, so these modules keep their names."""
