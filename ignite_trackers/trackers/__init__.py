"""Where records go: the protocol, delivery, and one module for each destination."""
