"""What users attach: handlers, loggers and `setup_tracking`."""
