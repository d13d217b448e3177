"""Values that are not scalars, one kind to a file, and their encodings."""
