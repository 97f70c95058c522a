"""Errors that the `bench` command prints as one message, without a traceback."""


class BenchError(Exception):
    """A failure whose message names its cause."""

    exit_code = 1


class InputError(BenchError):
    """Bad input, found before anything starts."""

    exit_code = 2


class UnsupportedError(InputError):
    """A well-formed request that this framework, device or machine cannot honour."""
