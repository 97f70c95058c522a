"""Tools for working on bench. They are not installed."""
