"""The reducer: from a step's output to the window that a handler writes."""
