"""`python -m corecli.worker JOB_FILE`: one rank."""

import ctypes
import faulthandler
import os
import signal
import sys
import time
import traceback
from pathlib import Path
from typing import NoReturn

_PR_SET_PDEATHSIG = 1


def main() -> NoReturn:
    _die_with_parent()
    faulthandler.enable()

    from corecli.errors import describe_error
    from corecli.worker.job import JobFile
    from corecli.worker.rank import run_rank
    from corecli.worker.records import RecordWriter

    job = JobFile.model_validate_json(Path(sys.argv[1]).read_bytes())
    records = RecordWriter(job.records, int(os.environ["RANK"]))
    try:
        run_rank(job, records).close()
    except BaseException as error:
        records.write("error", message=describe_error(error), time=time.time())
        traceback.print_exc()
        _exit(1)
    _exit(0)


def _die_with_parent() -> None:
    """Otherwise a SIGKILL of the launcher would leave this rank holding its device."""
    if sys.platform == "linux":
        parent = os.getppid()
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            _exit(1)


def _exit(code: int) -> NoReturn:
    """Skips the frameworks' exit handlers, which wait for peers that may be gone."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


if __name__ == "__main__":
    main()
