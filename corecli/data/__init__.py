"""Training data: prepared once in the bench process, then read by every worker."""
