"""The process that is one rank: the one training loop."""
