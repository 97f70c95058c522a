"""Models: where their shapes and weights come from, and what they cost."""
