"""The report in a real browser."""

import http.client
import math
import shlex
from urllib.parse import urlsplit

import psutil
import pytest

from bench_specs import Step
from bench_specs.result import PipelineLoad
from tests.support.results import curve, write_run

pytestmark = pytest.mark.slow
HOSTILE = "</script><img src=x onerror=alert(1)><b>"
LOSSES = [6 - step / 10 for step in range(1, 11)]


def report(bench, visit):
    bench("report", "--output", "page.html")
    return visit((bench.folder / "page.html").as_uri())


def plotted(page, name, field="data"):
    plot = page.locator(f".js-plotly-plot[data-chart='{name}']").first
    return plot.evaluate(f"plot => plot.{field}")


def column(page, cell):
    return [
        text.split("\n")[0] for text in page.locator(f"tbody tr:visible {cell}").all_inner_texts()
    ]


@pytest.fixture
def page(bench, visit):
    write_run(bench.results, name="slow", seconds=2.0)
    write_run(bench.results, name="fast", seconds=0.25, bias=2e-6, workload={"dp": 2})
    write_run(bench.results, name="wrong", seconds=0.1, bias=0.5)
    write_run(bench.results, name="broken", status="failed", error="rank 0 ran out of memory")
    return report(bench, visit)


def test_the_answer_comes_first_and_ranks_only_sound_runs(page):
    assert page.locator("h1").inner_text() == "fast dp=2 is fastest, 4.00× slow"
    assert column(page, ".name strong") == ["fast dp=2", "slow", "wrong", "broken"]
    assert column(page, ".place") == ["1", "2", "", ""]
    assert column(page, ".speed") == ["2,000", "500", "", ""]
    assert column(page, ".verdict") == ["verified", "verified", "mismatch", "failed"]
    assert "out of memory" in column(page, ".cause")[1]


def test_filters_sorting_and_picks(page):
    page.get_by_role("button", name="Tokens/s per device").click()
    assert column(page, ".name strong")[:2] == ["slow", "fast dp=2"]
    page.get_by_label("Plot wrong").uncheck()
    assert [trace["name"] for trace in plotted(page, "loss")] == ["fast dp=2", "slow", "broken"]
    page.get_by_label("Status").select_option("ok")
    page.get_by_label("Devices").select_option("1")
    assert column(page, ".name strong") == ["slow", "wrong"]
    assert [trace["name"] for trace in plotted(page, "loss")] == ["slow"]
    page.get_by_label("Framework").select_option("fast")
    assert page.get_by_text("No run passes").is_visible()


def test_plotted_values_are_the_results(page):
    assert plotted(page, "loss")[1]["y"] == pytest.approx(LOSSES)
    assert plotted(page, "perplexity")[1]["y"] == pytest.approx([math.exp(x) for x in LOSSES])
    assert plotted(page, "grad_norm")[1]["y"] == [2] * 10
    fast, wrong, tolerance = plotted(page, "difference")
    assert (fast["y"][2], wrong["y"][2], tolerance["y"][0]) == pytest.approx((2e-6, 0.5, 1e-5))
    page.get_by_label("Smoothing").fill("0.5")
    smooth = next(t for t in plotted(page, "loss") if t["name"] == "slow" and "run" in t["meta"])
    assert smooth["y"][1] == pytest.approx((0.5 * LOSSES[0] + LOSSES[1]) / 1.5)
    page.get_by_label("Log scale").check()
    assert plotted(page, "loss", "layout.yaxis.type") == "log"
    assert page.locator("#details .differs", has_text="dp").first.is_visible()


def test_a_constant_rate_fills_its_chart_and_the_speed_names_its_repeat(bench, visit):
    steps = [
        Step(step=n, repeat=repeat, loss=3.0, lr=3e-4, tokens_per_second_per_device=100 * repeat)
        for repeat in (1, 2)
        for n in (1, 2, 3)
    ]
    write_run(bench.results, steps)
    page = report(bench, visit)
    low, high = plotted(page, "lr", "layout.yaxis.range")
    assert low == 0
    assert 3e-4 < high < 4e-4
    assert plotted(page, "throughput")[0]["y"] == [100] * 3
    assert page.get_by_text("The first repeat").is_visible()


def test_a_long_run_keeps_every_spike_and_its_skips_are_shaded(bench, visit):
    spikes = {7_001: 9.0, 23_456: 7.0, 29_999: 8.0}
    steps = [Step(step=n, loss=spikes.get(n, 3.0), warmup=n < 3 or None) for n in range(1, 30_001)]
    steps[99:110] = [Step(step=n, skipped=True) for n in range(100, 111)]
    write_run(bench.results, steps)
    page = report(bench, visit)
    (trace,) = plotted(page, "loss")
    assert len(trace["x"]) < 7000
    assert {x: y for x, y in zip(trace["x"], trace["y"], strict=True) if y > 3} == spikes
    bands = [(s["name"], s["x0"], s["x1"]) for s in plotted(page, "loss", "layout.shapes")]
    assert bands == [("warmup", 0.5, 2.5), ("skipped", 99.5, 110.5)]


def test_pipelines_sweeps_and_scaling(bench, visit):
    def load(layout, first):
        stages = [
            {"pipeline_rank": rank, "layers": [rank], "idle_seconds": 0.1}
            | {"forward_seconds": seconds, "backward_seconds": 2 * seconds}
            for rank, seconds in enumerate((first, 0.4 - first))
        ]
        figures = {"bottleneck_rank": 1, "efficiency": 0.2 / (0.4 - first), "imbalance_bubble": 0}
        return PipelineLoad(layout=layout, stages=stages, **figures)

    keys = {"dp": 1, "pp": 2, "vpp": 1, "micro_batch": 4}
    write_run(
        bench.results,
        seconds=0.5,
        swept={"layout": "3,1"},
        workload=keys,
        pipeline=load("3,1", 0.2),
    )
    write_run(
        bench.results,
        seconds=0.8,
        swept={"layout": "2,2"},
        workload=keys,
        pipeline=load("2,2", 0.1),
    )
    write_run(bench.results, seconds=0.8)
    page = report(bench, visit)
    assert plotted(page, "stages")[1]["x"] == [400, 400]
    forward, backward = plotted(page, "timeline")
    assert backward["base"][-1] + backward["x"][-1] == pytest.approx(3 * 300)
    assert len(forward["x"]) == 4
    assert "800.0 ms" in page.locator("#pipelines tr", has_text="Even split, measured").inner_text()
    (speed,) = plotted(page, "speed-layout")
    assert (speed["x"], speed["y"]) == (["2,2", "3,1"], pytest.approx([625, 1000]))
    assert plotted(page, "scaling")[0]["y"] == pytest.approx([1, 1000 / 1250])


def test_text_stays_text_and_a_damaged_result_is_named(bench, visit):
    hostile = {"tags": [HOSTILE], "warnings": [HOSTILE], "error": HOSTILE}
    for value in (HOSTILE, "plain"):
        write_run(bench.results, swept={"data": value}, **hostile)
    (write_run(bench.results).path / "steps.jsonl").write_text("?\n")
    (write_run(bench.results).path / "result.json").write_text('{"schema_version": 99}')
    page = report(bench, visit)
    assert plotted(page, "speed-data")
    assert page.locator("main img, main b").count() == 0
    assert page.locator(".tag").first.inner_text() == HOSTILE
    assert page.locator(".warning").first.inner_text() == HOSTILE
    assert page.locator(".problem").count() == 2


def test_no_runs(bench, visit):
    assert report(bench, visit).locator("h1").inner_text() == "No runs yet"


def test_the_printed_command_does_the_same_work(toy, visit):
    flags = ("--set", "model.vocab=99", "--set", "optimizer.betas=[0.8,0.9]", "--skip", 2)
    first = toy.run(
        "-f", "bigram", "--seq-len", 16, "--steps", 9, "--set", "bigram.delay=0.06", *flags
    )
    page = report(toy, visit)
    assert plotted(page, "host.resident_bytes")[0]["y"][0] > 1e6
    again = toy.run(*shlex.split(page.locator("pre").inner_text())[2:])
    assert (again["work_id"], again["workload"]) == (first["work_id"], first["workload"])


def test_the_server_follows_a_run_and_serves_nothing_else(bench, visit):
    run = write_run(bench.results, repeats=(1,))
    server = bench.start("report", "--serve", "--port", 0)
    try:
        url = next(word for word in server.stderr.readline().split() if word.startswith("http"))
        (listening,) = psutil.Process(server.pid).net_connections()
        assert listening.laddr.ip == "127.0.0.1"
        page = visit(url)
        assert len(plotted(page, "loss")[0]["y"]) == 10
        with (run.path / "steps.jsonl").open("a") as file:
            file.write(curve(repeats=(1,), steps=11)[-1].to_json() + "\n")
        page.wait_for_function(
            "() => document.querySelector('[data-chart=loss]').data?.[0].y.length == 11"
        )

        def status(path, **headers):
            connection = http.client.HTTPConnection(urlsplit(url).netloc)
            connection.request("GET", path, headers=headers)
            return connection.getresponse().status

        assert status(f"/bench-results/{run.path.name}/result.json") == 404
        assert status("/", Host="other.example") == 403
        page.close()
    finally:
        server.kill()
        server.communicate()
