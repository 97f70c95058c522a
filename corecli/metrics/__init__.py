"""What is measured around a run: collectors, the environment, peak rates."""
