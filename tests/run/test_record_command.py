import json
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

pytestmark = pytest.mark.ranks
TRAINER = """
import os, sys, time
print("pid", os.getpid())
for step in range(1, 9):
    time.sleep(0.08)
    line = f"step {step}/8 | train loss {9 - step} | lr 1e-3 | (80.00 ms | 12800 tok/s)"
    print(line, file=sys.stderr)
    if step == 6:
        exec(sys.argv[1])
"""
AWAIT_A_SAMPLE = """
from pathlib import Path
while not any(file.read_text() for file in Path(os.environ["BENCH_RESULTS"]).glob("*/metrics*")):
    time.sleep(0.02)
"""


def command(at_step_6):
    return ("record", "--json", "--devices", 1, "--", sys.executable, "-c", TRAINER, at_step_6)


def test_a_trainer_is_followed_with_collectors_and_its_log_kept(bench):
    outcome = bench(*command(AWAIT_A_SAMPLE))
    result = outcome.json
    assert (result["status"], result["summary"]["tokens_per_second"]) == (
        "ok",
        pytest.approx(12800),
    )
    assert "step 8 loss 1.0000" in outcome.stderr
    assert "host.resident_bytes" in Path(result["path"], "metrics.jsonl").read_text()
    assert Path(result["path"], "output.log").read_text().count("train loss") == 8


def test_its_failure_is_reported(bench):
    result = bench(*command("raise MemoryError('no room')"), code=1).json
    assert (result["status"], result["summary"]["trained_steps"]) == ("failed", 6)
    assert "exited with code 1: after step 6: MemoryError: no room" in result["error"]


def test_ctrl_c_ends_it_and_keeps_its_steps(bench):
    process = bench.start(*command("time.sleep(600)"))
    while "step 5 " not in (line := process.stderr.readline()):
        assert line
    (trainer,) = psutil.Process(process.pid).children()
    process.send_signal(signal.SIGINT)
    result = json.loads(process.communicate()[0])
    assert (process.returncode, result["status"]) == (130, "interrupted")
    assert len(bench.steps(result)) == 6
    assert not trainer.is_running()


# A child in a session of its own, and a daemon whose parent has gone. None heeds SIGTERM.
STUBBORN = """
import signal, subprocess
signal.signal(signal.SIGTERM, signal.SIG_IGN)
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
daemon = subprocess.check_output("sleep 600 >/dev/null & echo $!", shell=True, process_group=0)
open("pids", "w").write(f"{os.getpid()} {child.pid} {int(daemon)}")
time.sleep(600)
"""


def start_stubborn(bench):
    process = bench.start(*command(STUBBORN))
    while not (pids := "".join(map(Path.read_text, bench.folder.glob("pids")))):
        assert process.poll() is None
        time.sleep(0.05)
    return process, [psutil.Process(int(pid)) for pid in pids.split()]


def survivors(processes, timeout=0):
    alive = psutil.wait_procs(processes, timeout)[1]
    for process in alive:
        process.kill()
    return alive


def test_a_second_ctrl_c_kills_at_once_and_any_number_lose_nothing(bench):
    process, family = start_stubborn(bench)
    signals = 0
    while not list(bench.results.glob("*/result.json")) or list(bench.results.glob("*/*lock*")):
        process.send_signal(signal.SIGINT)
        signals += 1
        time.sleep(0.02)
    result = json.loads(process.communicate()[0])
    assert (result["status"], result["error"]) == ("interrupted", "stopped by SIGINT")
    assert result["summary"]["trained_steps"] >= 6
    assert signals >= 2
    assert not survivors(family)


def test_no_process_outlives_a_killed_bench(bench):
    process, family = start_stubborn(bench)
    process.kill()
    process.communicate()
    assert not survivors(family, timeout=60)


def test_no_process_outlives_a_command_that_ends_by_itself(bench):
    leave = "import subprocess; print(subprocess.Popen(['sleep', '600'], process_group=0).pid)"
    result = bench(*command(leave)).json
    lines = Path(result["path"], "output.log").read_text().splitlines()
    (pid,) = filter(str.isdecimal, lines)
    assert result["status"] == "ok"
    assert not psutil.pid_exists(int(pid))


@pytest.mark.slow
@pytest.mark.full
def test_a_line_of_300_mb_is_kept_in_little_memory(bench):
    flood = """
for _ in range(300):
    sys.stdout.write("x" * 10**6)
import psutil
print("\\nresident", psutil.Process().parents()[1].memory_info().rss)
"""
    result = bench(*command(flood)).json
    log = Path(result["path"], "output.log")
    with log.open("rb") as file:
        file.seek(300 * 10**6)
        resident = int(file.read().split(b"resident")[1].split()[0])
    log.unlink()
    assert result["summary"]["trained_steps"] == 8
    assert resident < 200 * 10**6


def test_a_file_that_cannot_be_executed_is_named(bench):
    (bench.folder / "train").write_text("no interpreter is named")
    (bench.folder / "train").chmod(0o755)
    result = bench("record", "--json", "--", "./train", code=1).json
    assert result["error"] == "./train could not be run: Exec format error"


def test_a_command_that_trains_nothing_fails(bench):
    assert "no step was read" in bench("record", "--json", "--", "true", code=1).json["error"]
    assert "not a program" in bench("record", "--", "no-such-program", code=2).stderr
    assert "failed" in bench("show", "latest").stdout


def test_output_that_starts_with_zero_bytes_is_kept_and_read(bench):
    output = r"\0\0\0\0\nstep 1 loss 2.5\n"
    pattern = r"step (?P<step>\d+) loss (?P<loss>\S+)"
    result = bench("record", "--json", "--pattern", pattern, "--", "printf", output).json
    assert [step["loss"] for step in bench.steps(result)] == [2.5]
