"""The manual's links, and its lists of what the code has."""

import re
from pathlib import Path

import pytest

from dra_driver.config import native

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_contributing_names_only_files_that_exist():
    named = set(re.findall(r"`([\w/]+/\w+\.py)`", (ROOT / "CONTRIBUTING.md").read_text()))
    assert len(named) > 30
    assert [
        n for n in named if not ((ROOT / "dra_driver" / n).exists() or (ROOT / n).exists())
    ] == []


def test_the_config_reference_has_every_key_of_a_group():
    group = native.SCHEMA.json_schema()["properties"]["groups"]
    keys = set(re.findall(r"'(\w+)': \{[^{}]*'description'", str(group)))
    manual = "".join((ROOT / f"docs/{n}.md").read_text() for n in ("config", "networking", "vfs"))
    assert len(keys) > 10
    assert {key for key in keys - {"limits"} if not re.search(rf"\b{key}\b", manual)} == set()
