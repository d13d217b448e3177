"""Shows stored runs: as text, tables, plots and a page."""
