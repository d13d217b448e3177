"""TensorBoard: summaries, event files and the server."""
