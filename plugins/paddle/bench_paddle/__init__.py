"""bench's plugin for Paddle and its fleet."""
