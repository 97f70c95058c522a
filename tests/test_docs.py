"""The manual's links lead somewhere, the README finds every page, and the flags shown exist."""

import re

import pytest

from tests.conftest import ROOT
from tests.test_cli import commands

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def links(page):
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_readme_links_every_page():
    assert set(PAGES[1:]) <= {target for target, _ in links(PAGES[0])}


def test_every_flag_that_is_shown_is_one_of_its_command():
    flags = {
        name: {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
        for name, command in commands().items()
    }
    text = "\n".join(page.read_text() for page in PAGES).replace("\\\n", " ")
    shown = {
        (name, flag)
        for name, rest in re.findall(rf"\bbench ({'|'.join(flags)})( [^`\n#]*)", text)
        for flag in re.findall(r"(?<=[ \[])--?[a-z][\w-]*", rest.partition(" -- ")[0])
    }
    assert ("gate", "--baseline-ref") in shown
    assert {(name, flag) for name, flag in shown if flag not in flags[name]} == set()
