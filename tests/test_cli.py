import json
import re
import shlex

import pytest
import typer
from typer.testing import CliRunner

from corecli.cli import COMMANDS, make_app
from corecli.commands.help import PAGES
from corecli.tune.space import TUNED_KEYS


def test_every_command_can_be_loaded():
    app = make_app()
    assert {each.name for each in app.registered_commands + app.registered_groups} == set(COMMANDS)


def test_help_lists_the_commands_without_importing_them(bench):
    outcome = bench("--help", env={"PYTHONVERBOSE": "1"})
    assert all(re.search(rf"\W {name} ", outcome.stdout) for name in COMMANDS)
    assert "import 'corecli.cli'" in outcome.stderr
    assert not re.search(r"import '(bench_specs|corecli.commands)", outcome.stderr)


def commands(group=None, path=()):
    """Every command by its words, such as "data show"."""
    found = {}
    for name, command in (group or typer.main.get_command(make_app())).commands.items():
        if hasattr(command, "commands"):
            found |= commands(command, (*path, name))
        else:
            found[" ".join((*path, name))] = command
    return found


def help_of(name, flag):
    words = [*name.split(), flag]
    outcome = CliRunner().invoke(make_app(words[:1]), words, prog_name="bench", terminal_width=78)
    assert outcome.exit_code == 0, outcome.output
    return outcome.output


def flags_listed(text):
    return set(re.findall(r"^  (?:-\w, )?(--[\w-]+)", text, re.MULTILINE))


@pytest.mark.parametrize(("name", "command"), commands().items(), ids=list(commands()))
def test_help_is_short_and_help_all_is_whole(name, command):
    page = PAGES[name]
    flags = {each.opts[0] for each in command.params if each.opts[0][0] == "-" and not each.hidden}
    short = help_of(name, "--help")
    assert len(short.splitlines()) <= 90
    assert max(map(len, short.splitlines())) <= 80
    assert flags_listed(short) == (set(page.common.split()) if page.common else flags)
    assert ("--help-all" in short) == bool(page.common)
    assert flags_listed(help_of(name, "--help-all")) == flags

    names = {spelling for each in command.params for spelling in each.opts}
    for example in page.examples:
        assert example in short
        assert example.startswith(f"bench {name} ")
        words = shlex.split(example.partition(" -- ")[0])
        assert {word for word in words if word.startswith("-")} <= names


def stated_defaults(name):
    """What follows "Default:" in the help of each flag, by the flag's workload key."""
    rows = re.split(r"\n(?=  -|\S|\n)", help_of(name, "--help-all"))
    found = (re.search(r"--([\w-]+).* Default: (.*)\.$", " ".join(row.split())) for row in rows)
    return {each[1].replace("-", "_"): each[2] for each in found if each}


@pytest.mark.parametrize("name", ["run", "gate"])
def test_a_default_that_help_states_is_the_one_that_is_used(toy, name):
    planned = toy(name, "-f", "bigram", "--dry-run", "--json").stdout.splitlines()[0]
    workload = json.loads(planned)["workload"]
    numbers = {key: int(text) for key, text in stated_defaults(name).items() if text.isdecimal()}
    assert "steps" in numbers
    assert numbers == {key: workload[key] for key in numbers}


def test_help_gives_no_default_for_what_tune_searches():
    stated = stated_defaults("tune")
    assert {key for key, text in stated.items() if text == "searched"} == set(TUNED_KEYS)


@pytest.mark.parametrize(("key", "others"), [("pp", "--model gpt2"), ("model", "--pp 2")])
def test_help_gives_no_default_for_what_a_plan_must_be_given(bench, key, others):
    assert f"--{key}" in bench("layout", "plan", *others.split(), code=2).stderr
    assert key not in stated_defaults("layout plan")


@pytest.mark.parametrize("name", PAGES)
def test_a_page_rewords_only_flags_that_its_command_has(name):
    page = PAGES[name]
    assert {*page.texts, *page.defaults} <= {each.opts[0] for each in commands()[name].params}
