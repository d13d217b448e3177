"""A run's folder and the format of its files, for writers and readers alike."""
