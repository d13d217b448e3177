"""Measures this package and its peers in turn, in one run. `make bench` runs all; docs/performance.md has figures."""
