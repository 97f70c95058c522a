"""What the launchers refuse, write and open."""

import ipaddress
import json
import subprocess

import pytest

from tests.support.processes import wait_until, workers

TWO = ("-f", "bigram", "--dp", 2, "--nodes", 2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (TWO, "needs --launcher slurm or torchrun"),
        (("-f", "bigram", "--nodes", 2), "cannot be dealt evenly over 2 nodes"),
        ((*TWO, "--launcher", "torchrun"), "torchrun.hosts names 0"),
        (("-f", "bigram", "--set", "slurm.prefix=x"), "slurm.prefix needs --launcher slurm"),
        (
            (*TWO[:4], "--launcher=slurm", "--set=slurm.srun=--gpus-per-task=1", "--dry-run"),
            "use --gpus-per-node",
        ),
    ],
)
def test_refusals(toy, flags, message):
    assert message in toy("run", *flags, code=2).stderr


def test_users_text_stays_text_in_a_job_script(toy):
    words = ["a b", "$(touch made)", "`touch made`", "x\ntouch made", "it's"]
    options = {"slurm": {"prefix": words, "sbatch": ["--comment=x\ntouch made"]}}
    (toy.folder / "work.json").write_text(json.dumps({"plugins": options}))
    script = toy.run("work.json", *TWO, "--launcher", "slurm", "--dry-run")["script"]
    assert "sbatch --parsable" in script
    srun = toy.folder / "srun"
    srun.write_text("#!/bin/sh\nprintf '%s\\0' \"$@\"\n")
    srun.chmod(0o755)
    how = {"cwd": toy.folder, "env": {"PATH": f"{toy.folder}:/usr/bin:/bin"}, "text": True}
    passed = subprocess.check_output(["sh", "-c", script], **how).split("\0")
    assert passed[:3] == ["--nodes=2", "--ntasks=2", "--ntasks-per-node=1"]
    assert passed[5:10] == words
    assert not (toy.folder / "made").exists()


@pytest.mark.parametrize(
    "framework",
    [
        pytest.param("fsdp", marks=pytest.mark.slow),
        pytest.param("megatron", marks=pytest.mark.full),
    ],
)
def test_on_one_machine_torch_listens_on_loopback_alone(bench, framework):
    process = bench.start("run", "-f", framework, "--dp", 2, "--seq-len", 16, "--steps", 100_000)
    try:
        wait_until(lambda: "step 1/" in process.stderr.readline())
        sockets = [each for worker in workers(bench) for each in worker.net_connections()]
    finally:
        process.terminate()
        process.communicate()
    assert any(each.status == "LISTEN" for each in sockets)
    assert all(ipaddress.ip_address(each.laddr.ip).is_loopback for each in sockets)
