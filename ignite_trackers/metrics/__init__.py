"""Only the name under which meters of release 0.2.0 were pickled."""
