"""The first screen, the tables and the controls, in a real browser."""

import shlex

import pytest

from tests.report.reading import PHONE, chart, column, drag_to_zoom, names, plotted, ranges
from tests.support.results import preset, write_run

pytestmark = pytest.mark.slow
ERROR = "rank 0 ran out of memory"


def comparison(results):
    keys = {"model": preset("gpt2") | {"name": "gpt2"}}
    write_run(results, name="slow", seconds=2.0, workload=keys)
    write_run(results, name="fast", seconds=0.25, bias=2e-6, workload=keys | {"dp": 2})
    write_run(results, name="middle", seconds=1.0, workload=keys)
    write_run(results, name="wrong", seconds=0.1, bias=0.5, workload=keys)
    write_run(results, name="broken", status="failed", error=ERROR, workload=keys)


@pytest.fixture
def page(report):
    return report(comparison)


def test_the_answer_comes_first_and_ranks_only_sound_runs(page):
    assert page.locator("h1").inner_text() == "fast dp=2 is fastest, 2.00× middle"
    assert column(page, ".name strong") == ["fast dp=2", "middle", "slow", "wrong", "broken"]
    assert column(page, ".place") == ["1", "2", "3", "", ""]
    assert column(page, ".speed") == ["2,000", "1,000", "500", "", ""]
    assert column(page, ".verdict") == [*["verified (curves only)"] * 3, "mismatch", "failed"]
    mismatch, failure = page.locator("#headline li").all()
    assert "wrong: with slow as the baseline, at step 3" in " ".join(mismatch.inner_text().split())
    assert ERROR in failure.inner_text()
    assert failure.bounding_box()["y"] < 300


def test_the_headline_follows_the_filters(page):
    page.get_by_label("Devices").select_option("1")
    assert page.locator("h1").inner_text() == "middle is fastest, 2.00× slow"
    assert names(page, "loss") == ["middle", "slow", "wrong", "broken"]
    page.get_by_label("Status").select_option("failed")
    assert page.locator("h1").inner_text() == "broken failed"
    page.get_by_label("Framework").select_option("fast")
    assert page.locator("h1").inner_text() == "No run passes these filters"
    page.get_by_role("button", name="Show all the runs").click()
    assert len(column(page, ".name")) == 5
    assert page.get_by_label("Status").input_value() == ""


def test_a_filter_leaves_the_baseline_of_the_ratios_in_sight(page):
    page.get_by_label("Framework").select_option("middle")
    assert column(page, ".name strong") == ["middle", "slow"]
    assert column(page, "[data-key=ratio]")[1] == "baseline"
    assert names(page, "loss") == ["middle"]


def test_the_limits_of_a_verdict_are_in_the_headline_and_once_under_the_table(page):
    lead = page.locator(".lead").inner_text()
    assert lead.startswith("These are the two fastest of 3 ranked runs.")
    assert "as the runs did not both record them" in lead
    (footnote,) = page.locator(".footnote").all_inner_texts()
    assert footnote.startswith("1 Weights, layer outputs")
    assert page.locator(".outcome sup").all_inner_texts() == ["1", "1"]


def test_unticking_every_run_leaves_a_hint(page):
    for box in page.locator(".pick input").all():
        box.uncheck()
    assert page.get_by_text("No run is ticked").is_visible()
    page.get_by_role("button", name="plot the usual ones").click()
    assert len(names(page, "loss")) == 5


def test_the_cause_and_the_command_are_one_click_away(page):
    page.context.grant_permissions(["clipboard-read"])
    page.locator(".opener", has_text="broken").click()
    details = page.locator(".more:visible")
    assert ERROR in details.inner_text()
    details.get_by_role("button", name="Copy").click()
    copied = page.evaluate("navigator.clipboard.readText()")
    assert copied == details.locator("pre").inner_text()
    assert copied.startswith("bench run -f broken --model gpt2")


def test_the_view_survives_its_controls_a_reload_and_a_link(page, visit):
    page.get_by_label("Devices").select_option("1")
    page.get_by_role("button", name="Tokens/s per device").click()
    page.get_by_label("Plot wrong").uncheck()
    x, y = drag_to_zoom(page, "loss")
    assert 3 < x[0] < x[1] < 8
    page.get_by_label("Smoothing").fill("0.5")
    assert ranges(page, "loss") == [pytest.approx(x), pytest.approx(y)]
    page.get_by_label("Log scale").check()
    for shown in (page, visit(page.url)):
        assert plotted(shown, "loss", "layout.yaxis.type") == "log"
        new_x, logarithms = ranges(shown, "loss")
        assert [*new_x, *(10**each for each in logarithms)] == pytest.approx([*x, *y])
        assert column(shown, ".name strong") == ["slow", "middle", "wrong", "broken"]
        assert not shown.get_by_label("Plot wrong").is_checked()
        assert shown.get_by_label("Smoothing").input_value() == "0.5"
    shown.reload()
    assert ranges(shown, "loss")[0] == pytest.approx(x)
    shown.get_by_text("Reset zoom").click()
    assert ranges(shown, "loss")[0] == [1, 10]


def test_it_works_by_keyboard(page):
    def tab_to(selector):
        for _ in range(60):
            page.keyboard.press("Tab")
            if page.evaluate("selector => document.activeElement.matches(selector)", selector):
                return
        pytest.fail(f"Tab does not reach {selector}")

    page.locator("h1").click()
    tab_to("[data-action=sort]")
    page.keyboard.press("Enter")
    page.keyboard.press("Enter")
    assert column(page, ".place") == ["3", "2", "1", "", ""]
    tab_to(".pick input")
    page.keyboard.press("Space")
    assert not page.get_by_label("Plot slow").is_checked()
    tab_to(".opener")
    page.keyboard.press("Enter")
    tab_to(".more button")
    tab_to("[data-chart=loss]")
    chart(page, "loss")
    for key in ("ArrowRight", "ArrowRight", "+"):
        page.keyboard.press(key)
    assert ranges(page, "loss")[0] == [1.5, 6]
    page.keyboard.press("ArrowRight")
    page.locator("#spoken", has_text="step 3").wait_for()
    assert "middle : 5.7" in page.locator("#spoken").text_content()
    page.keyboard.press("0")
    assert ranges(page, "loss")[0] == [1, 10]


def test_the_scheme_follows_the_system(page):
    def brightness():
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        paper = plotted(page, "loss", "querySelector('.main-svg').style.backgroundColor")
        return [int(each[4:].split(",")[0]) for each in (colour, paper)]

    assert min(brightness()) > 200
    page.emulate_media(color_scheme="dark")
    assert max(brightness()) < 50
    page.emulate_media(color_scheme="light")


def test_on_a_phone_a_swipe_over_a_chart_scrolls(stored_page, visit):
    page = visit(stored_page(comparison), **PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    box = chart(page, "loss").bounding_box()
    before = page.evaluate("scrollY")
    session = page.context.new_cdp_session(page)
    for kind, rise in (("touchStart", 0), *(("touchMove", n) for n in (30, 60, 120))):
        point = {"x": 200, "y": box["y"] + 160 - rise}
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    page.wait_for_function("before => scrollY > before + 50", arg=before)
    assert plotted(page, "loss", "layout.xaxis.autorange") is True


def test_no_runs(bench, visit):
    bench("report", "--output", "page.html")
    assert visit((bench.folder / "page.html").as_uri()).locator("h1").inner_text() == "No runs yet"


def test_the_printed_command_does_the_same_work(toy, visit):
    flags = ("--set", "model.vocab=99", "--set", "optimizer.betas=[0.8,0.9]", "--skip", 2)
    first = toy.run(
        "-f", "bigram", "--seq-len", 16, "--steps", 9, "--set", "bigram.delay=0.06", *flags
    )
    toy("report", "--output", "page.html")
    page = visit((toy.folder / "page.html").as_uri())
    assert plotted(page, "host.resident_bytes")[0]["y"][0] > 1e6
    again = toy.run(*shlex.split(page.locator("pre").text_content())[2:])
    assert (again["work_id"], again["workload"]) == (first["work_id"], first["workload"])
