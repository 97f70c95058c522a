"""The files of InfiniMetrics: its training configs, and the results that its dashboard reads."""
