"""The Ignite side: handlers, timing, the reducer, monitors and loggers."""
