"""Stands in for a Python command, which a warm server runs in a fork of itself.

The fork gets this process's streams, working folder and variables. Signals to this process reach
the fork, and this process ends as the fork does. Where no server can be had, it becomes the command
itself. It starts often, so it imports little.
"""

import fcntl
import json
import os
import signal
import socket
import sys
from hashlib import sha256

HOME_VARIABLE = "BENCH_TEST_WARM"
"""Names the private folder of the servers' sockets. The servers end when it is removed."""

_READ_AFTER_IMPORT = ("BENCH_", "PYTEST_", "PYTHONPATH", "PWD", "OLDPWD", "WORLD_SIZE")
_READ_AFTER_IMPORT += ("PADDLE_TRAINERS_NUM", "PADDLE_TRAINER_ENDPOINTS")
_READ_AFTER_IMPORT += ("PACE", "DELAYS", "PRETEND_")  # Test plugins read these.
_QUIET_PYTHON_SETTINGS = ("PYTHONPATH", "PYTHONUNBUFFERED", "PYTHONHASHSEED", "PYTHONIOENCODING")
"""tox sets the last two."""


def is_read_after_import(name):
    """A library may read any other variable as it loads, so each value gets its own server."""
    return name.startswith(_READ_AFTER_IMPORT)


def forked(command, imports, variables=None):
    """The command line that runs `command` in a fork of the server which has made `imports`.

    `variables` are those that the command would set before it makes them.
    """
    arguments = [imports, json.dumps(variables or {}), *map(str, command)]
    return [sys.executable, "-I", "-S", __file__, *arguments]


def _connect(address):
    connection = socket.socket(socket.AF_UNIX)
    if connection.connect_ex(address):
        connection.close()
        return None
    return connection


def _start_server(address, imports, variables):
    """Returns once it listens, or has failed to make its imports."""
    import subprocess

    server = __file__.replace("stand_in.py", "server.py")
    with open(f"{address}.log", "ab") as log:  # noqa: PTH123
        subprocess.run(
            [sys.executable, server, address, imports],
            env={name: value for name, value in variables.items() if name != "PYTHONPATH"},
            cwd=os.environ[HOME_VARIABLE],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


def _reach_server(imports, early_variables):
    # Such a setting as PYTHONVERBOSE asks about the imports themselves.
    if any(name.startswith("PYTHON") for name in os.environ.keys() - _QUIET_PYTHON_SETTINGS):
        return None
    variables = os.environ | early_variables
    fixed = sorted(item for item in variables.items() if not is_read_after_import(item[0]))
    key = sha256(json.dumps(fixed).encode()).hexdigest()[:12]
    address = f"{os.environ[HOME_VARIABLE]}/{imports}-{key}"
    with open(f"{address}.lock", "w") as lock:  # noqa: PTH123
        fcntl.flock(lock, fcntl.LOCK_EX)
        if connection := _connect(address):
            return connection
        _start_server(address, imports, variables)
        return _connect(address)


def _main(imports, early_variables, *command):
    connection = _reach_server(imports, json.loads(early_variables))
    if connection is None:
        os.execv(command[0], command)
    request = {"command": command, "variables": dict(os.environ), "folder": os.getcwd()}  # noqa: PTH109
    socket.send_fds(connection, [b"."], [0, 1, 2])
    connection.sendall(json.dumps(request).encode() + b"\n")
    answers = connection.makefile()
    fork = int(answers.readline())
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda received, _: os.kill(fork, received))
    code = int(answers.readline())
    if code < 0:
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


if __name__ == "__main__":
    _main(*sys.argv[1:])
