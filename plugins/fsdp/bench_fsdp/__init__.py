"""bench's plugin for torch's own FSDP, DDP, tensor and pipeline parallelism."""
