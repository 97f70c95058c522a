"""`bench estimate`, and the estimate under `bench layout`."""

import codecs
import shlex

import pytest

pytestmark = pytest.mark.slow

LLAMA = "--model llama3-8b --precision bf16 --seq-len 8192 --micro-batch 1"
B200_ROW = (
    "-f megatron --model llama3-70b --set model.layers=12 --precision bf16 --seq-len 4096 --tp 2 "
    "--dp 4 --micro-batch 1 --global-batch 16 --sequence-parallel --no-overlap "
    "--device-name 'NVIDIA B200'"
)
DEVICE_FILE = """\
name = "Acme X1"
tflops.bf16 = 400
memory_gib = 64
memory_bandwidth = 1600
link_bandwidth = 200
network_bandwidth = 25
"""
DEVICE_PLUGIN = """
from bench_specs import Device, Hardware, hookimpl

BENCH_API = 1


class Acme(Device):
    name = kind = backend = "acme"

    def peak_tflops(self, model, precision):
        return 400.0

    def hardware(self):
        links = {"link_bandwidth": 200, "network_bandwidth": 25}
        return [Hardware(name="Acme X1", memory_gib=64, memory_bandwidth=1600, **links)]


@hookimpl
def bench_devices():
    return [Acme()]
"""


def estimate(bench, command, **options):
    return bench("estimate", *shlex.split(command), **options)


@pytest.fixture
def megatron():
    pytest.importorskip("bench_megatron")


@pytest.mark.usefixtures("megatron")
def test_a_measured_row(bench):
    made = estimate(bench, f"{B200_ROW} --json").json
    assert made["step_seconds"] == pytest.approx(0.7255, rel=0.05)
    assert made["peak_memory_bytes"] == pytest.approx(60.68 * 2**30, rel=0.015)
    assert made["tokens_per_second_per_device"] == pytest.approx(8192 / made["step_seconds"])
    assert made["mfu"] == pytest.approx(made["tflops_per_device"] / 2250)
    assert (made["estimate"], made["fits"], made["extrapolated"]) == (True, True, False)
    assert "were off by" in estimate(bench, B200_ROW).stdout


def test_a_sweep_gives_a_document_for_each_setting_whether_or_not_it_fits(bench):
    done = estimate(bench, f"{LLAMA} --device-name H100 --sweep tp=1,3,8 --json")
    assert [(made["sweep"], made["fits"]) for made in done.documents] == [
        ({"tp": 1}, False),
        ({"tp": 8}, True),
    ]
    assert all(made["extrapolated"] and "measured_error" not in made for made in done.documents)
    assert "skipped tp=3" in done.stderr
    assert "taken to be the NVIDIA H100 80GB HBM3, and not 'NVIDIA H100 PCIe'" in done.stderr


@pytest.mark.parametrize("tokens", ["1.5T", "1500b", "1.5e12", "1_500_000_000_000"])
def test_tokens_and_a_price_give_days_and_a_cost(bench, tokens):
    flags = f"{LLAMA} --device-name B300 --dp 8 --global-batch 64 --tokens {tokens} --price 2.5"
    made = estimate(bench, f"{flags} --json").json
    hours = 1.5e12 / (64 * 8192) * made["step_seconds"] / 3600
    found = (made["days"], made["device_hours"], made["cost"])
    assert found == pytest.approx((hours / 24, 8 * hours, 8 * 2.5 * hours))
    low, high = made["step_seconds_range"]
    assert low < made["step_seconds"] < high


def test_a_sweep_is_one_table(bench):
    flags = f"{LLAMA} --dp 8 --tokens 1T --price 2 --sweep 'device_name=H100 SXM,GB200,L40S'"
    lines = estimate(bench, flags).stdout.splitlines()
    assert sum("days" in line and "cost" in line for line in lines) == 1
    assert [line.split()[0] for line in lines if " GiB" in line] == ["H100", "GB200", "L40S"]
    assert any("does not fit" in line for line in lines)


@pytest.mark.usefixtures("megatron")
def test_what_only_a_script_has_is_estimated_and_not_run(bench):
    flags = "-f megatron --model qwen3-30b-a3b --precision bf16 --seq-len 4096 --dp 8 --ep 8"
    flags += " --set megatron.token_dispatcher=hybridep"
    done = estimate(bench, f"{flags} --device-name GB200 --json")
    assert done.json["devices_per_node"] == 72
    assert "runs only in Megatron-LM's own script" in done.stderr


def test_an_unknown_device_lists_the_known_ones_and_says_how_to_add_one(bench):
    said = estimate(bench, "--device-name 'Acme Z9'", code=2).stderr
    for name in ("A100", "H100", "H200", "H800", "H20,", "B200,", "GB300", "MI300X"):
        assert name in said
    assert "TOML file" in said
    assert "Device.hardware" in said


def test_a_file_or_a_plugin_adds_a_device(bench, plugin_path):
    saved = codecs.BOM_UTF8 + DEVICE_FILE.replace("\n", "\r\n").encode()
    (bench.folder / "x1.toml").write_bytes(saved)
    from_file = estimate(bench, f"{LLAMA} --tp 8 --device-name x1.toml --json").json
    assert (from_file["device_name"], from_file["device_memory_bytes"]) == ("Acme X1", 2**36)
    assert from_file["mfu"] == pytest.approx(from_file["tflops_per_device"] / 400)
    folder = plugin_path("acme", "acme_device")
    (folder / "acme_device.py").write_text(DEVICE_PLUGIN)
    added = estimate(bench.use(folder), f"{LLAMA} --tp 8 --device-name 'acme x1' --json").json
    assert added == from_file


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--device-name typo.toml", "unknown key memory_gb; did you mean memory_gib?"),
        ("--device-name H20", "no fp32 peak for NVIDIA H20; use --precision bf16"),
        ("--device-name B200 --device cpu", "NVIDIA B200 is no cpu device"),
        ("--device-name B200 --dp 8 --nodes 2 --devices-per-node 8", "leave one of them out"),
        ("--device-name A100 --precision fp8", "no fp8 peak for NVIDIA A100"),
        ("--device-name H200 --precision fp8 --set fp8.recipe=mxfp8", "H200 has no MXFP8"),
        ("--device-name B200 --price 2", "add --tokens"),
        ("--device-name B200 --tokens 1T --price nan", "is no price"),
        ("--device-name B200 --tokens 1,5T", "is no number of tokens"),
        ("--device-name B200 --tokens 1e999", "is no number of tokens"),
        ("--device-name B200 --resume latest", "give it that run's workload.json"),
        ("--devices-per-node 0", "should be 1 or more"),
    ],
)
def test_refusals(bench, flags, message):
    (bench.folder / "typo.toml").write_text(DEVICE_FILE.replace("memory_gib", "memory_gb"))
    assert message in estimate(bench, flags, code=2).stderr


def test_this_machine_is_measured_once(bench):
    first = estimate(bench, "--device cpu --dp 2 --json").json
    assert 1e-4 < first["step_seconds"] < 10
    assert "mfu" not in first
    assert estimate(bench, "--device cpu --dp 2 --json").json == first


@pytest.mark.usefixtures("megatron")
def test_the_planner_agrees_with_the_estimate(bench):
    flags = f"{LLAMA} -f megatron --pp 4 --dp 2 --global-batch 32 --device-name H200 --json"
    planned = bench("layout", "plan", "--cost", "time", *shlex.split(flags)).json
    made = estimate(bench, f"{flags} --layout auto --layout-cost time").json
    assert (planned["unit"], planned["layout"]) == ("seconds", made["layout"])
    assert planned["step_time"] == pytest.approx(made["step_seconds"])
    assert planned["rank_memory_bytes"] == made["rank_memory_bytes"]
    assert planned["speedup"] > 1


@pytest.mark.usefixtures("megatron")
def test_an_imported_run_calibrates(bench, samples):
    log = samples / "logs" / "megatron_2025_primus_colour.log"
    run = bench("import", log, "--device-name", "AMD Instinct MI300X", "--json").json
    flags = "-f megatron --model llama3-8b --precision bf16 --seq-len 8192 --dp 8 --micro-batch 2"
    flags += " --calibrate latest --json"
    made = estimate(bench, f"{flags} --global-batch 256").json
    assert (made["device_name"], made["calibrated_on"]) == ("AMD Instinct MI300X", [run["run_id"]])
    # The log has half this batch, at 14.97 s a step and 132.8 GiB.
    assert made["step_seconds"] == pytest.approx(2 * 14.97, rel=0.01)
    assert made["peak_memory_bytes"] == pytest.approx(132.8 * 2**30, rel=0.03)
    said = estimate(bench, f"{flags} --global-batch 256 --device-name B200", code=2).stderr
    assert "it ran on AMD Instinct MI300X" in said


def test_a_log_that_says_too_little_cannot_calibrate(bench, samples):
    pytest.importorskip("bench_megatron")
    bench("import", samples / "logs" / "megatron_2024_mixtral_16xh100.log")
    said = estimate(bench, "--device-name H200 --calibrate latest", code=2).stderr
    assert "import it again with --model, --seq-len" in said


def test_a_stored_run_calibrates(toy):
    flags = ["-f", "bigram", "--device", "cpu", "--steps", "6"]
    run = toy.run(*flags)
    made = toy("estimate", *flags, "--calibrate", run["run_id"], "--json").json
    assert made["step_seconds"] == pytest.approx(run["summary"]["step_seconds"]["mean"], rel=0.05)


@pytest.mark.usefixtures("megatron")
def test_lora_is_estimated_without_transformer_engine(bench):
    flags = f"-f megatron {LLAMA} --device-name H200 --set lora.rank=8 --json"
    without = estimate(bench, f"{flags} --set megatron.transformer_engine=false").json
    assert estimate(bench, flags).json["memory"] == without["memory"]
