"""`python server.py ADDRESS IMPORTS`: imports once, and then forks for each stand-in that calls.

The server never runs a command itself, so no fork sees what another has done. It is started by its
path, as the package `tests` must still be found through each command's own PYTHONPATH.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import time
from pathlib import Path

from stand_in import HOME_VARIABLE, is_read_after_import
from warm_imports import IMPORTS

_IDLE_SECONDS = 600
"""A framework's server takes seconds to start again, and holds about 300 MB while it waits."""


def _serve(address):
    """Returns only in a new fork, with the connection to its stand-in."""
    listener = socket.socket(socket.AF_UNIX)
    Path(address).unlink(missing_ok=True)
    listener.bind(address)
    listener.listen()
    if os.fork():
        os._exit(0)  # This tells the stand-in that started it to connect.
    owner = os.pidfd_open(int(Path(os.environ[HOME_VARIABLE], "owner").read_text()))
    last_call = time.monotonic()
    while Path(address).exists() and time.monotonic() - last_call < _IDLE_SECONDS:
        ready, _, _ = select.select([listener, owner], [], [], 1)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        if owner in ready:
            break
        if ready:
            last_call = time.monotonic()
            connection, _ = listener.accept()
            if not os.fork():
                listener.close()
                os.close(owner)
                return connection
            connection.close()
    os._exit(0)


def _fork_for(connection):
    """Returns only in the command's process, with its request. Its parent reports how it ends."""
    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    with connection.makefile() as lines:
        request = json.loads(lines.readline())
    command = os.fork()
    for number, stream in enumerate(streams):
        if not command:
            os.dup2(stream, number)
        os.close(stream)
    if not command:
        connection.close()
        os.setsid()
        return request
    with contextlib.suppress(OSError):
        connection.sendall(f"{command}\n".encode())
    ready, _, _ = select.select([connection, os.pidfd_open(command)], [], [])
    if connection in ready:  # The stand-in was killed.
        os.kill(command, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(command, 0)[1])
    with contextlib.suppress(OSError):
        connection.sendall(f"{code}\n".encode())
    os._exit(0)


def _could_change_imports(folder):
    """Whether a fresh Python with this folder on its path might have imported something else."""
    for path in Path(folder).glob("*"):
        name = path.name.partition(".")[0]
        is_module = path.suffix in (".py", ".so") or (path / "__init__.py").exists()
        is_plugin = name == "tests" or name.startswith("bench_")
        if (name in sys.modules and path.suffix != ".dist-info") or (is_module and not is_plugin):
            return True
    return False


def _become(command, variables, folder):
    os.chdir(folder)
    python_path = variables.get("PYTHONPATH")
    folders = [os.path.abspath(each) for each in python_path.split(":")] if python_path else []  # noqa: PTH100
    if any(map(_could_change_imports, folders)):
        os.execve(command[0], command, variables)
    for name in filter(is_read_after_import, list(os.environ)):
        del os.environ[name]
    os.environ.update({name: variables[name] for name in filter(is_read_after_import, variables)})
    sys.path[:0] = folders
    importlib.invalidate_caches()
    if command[0] == sys.executable:
        module, *arguments = command[command.index("-m") + 1 :]
        sys.argv = [module, *arguments]
        sys.stdout.reconfigure(write_through=True, line_buffering=True)
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    else:
        sys.argv = command
        runpy.run_path(command[0], run_name="__main__")


if __name__ == "__main__":
    del sys.path[0]
    gc.disable()
    IMPORTS[sys.argv[2]]()
    gc.freeze()  # Else each fork would copy every page that the collector visits.
    gc.enable()
    _become(**_fork_for(_serve(sys.argv[1])))
