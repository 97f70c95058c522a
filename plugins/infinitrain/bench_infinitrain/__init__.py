"""bench's plugin for InfiniTrain."""
