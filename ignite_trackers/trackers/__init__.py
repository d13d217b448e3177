"""The base class of destinations, and one module for each."""
