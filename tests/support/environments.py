"""New virtual environments that borrow this one's libraries, so that nothing is downloaded."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path


def new_environment(home, without=()):
    """It holds nothing of bench. Returns its interpreter."""
    venv.create(home, symlinks=True)
    packages = next(home.glob("lib/python*/site-packages"))
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "bench" not in path.name and not path.name.startswith(tuple(without)):
            (packages / path.name).symlink_to(path)
    return home / "bin/python"


def pip(*arguments):
    offline = ("--quiet", "--no-index", "--no-deps", "--no-build-isolation")
    subprocess.run([sys.executable, "-m", "pip", *arguments, *offline], check=True)


def install_into(folder, *projects):
    """Installs plugins into a folder that `bench.use` takes."""
    pip("install", "--no-compile", "--target", folder, *projects)
    return folder
