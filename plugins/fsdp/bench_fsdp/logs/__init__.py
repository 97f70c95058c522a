"""Readers for the logs of trainers that are built on torch."""
