"""bench's plugin for megatron-core."""
