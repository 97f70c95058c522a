"""An example plugin for bench."""
