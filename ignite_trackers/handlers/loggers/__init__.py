"""Our loggers, and the one way in which handlers write to them and to Ignite's."""
