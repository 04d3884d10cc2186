"""The code in the docs runs, their links lead somewhere, and the reference is complete."""

import inspect
import re
from pathlib import Path

import pytest

import feddl_torch as fdl

ROOT = Path(__file__).parents[1]
PAGES = {
    str(path.relative_to(ROOT)): path
    for pattern in ("*.md", "docs/*.md", "examples/*/*.md")
    for path in ROOT.glob(pattern)
}


def text(path):
    return path.read_text(encoding="utf-8")


@pytest.mark.parametrize("name", sorted(name for name, path in PAGES.items() if "```python" in text(path)))
def test_python_blocks_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "docs"}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text(PAGES[name]), re.DOTALL)), namespace)
    assert name == "docs/analytics.md" or namespace["session"].round > 0


@pytest.mark.parametrize("name", sorted(PAGES))
def test_links_lead_somewhere(name):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text(PAGES[name])):
        path = PAGES[name].parent / target if target else PAGES[name]
        assert path.exists(), target
        if anchor:
            assert anchor in [title.lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", text(path))]


def test_the_reference_names_every_public_name_and_session_keyword():
    reference = text(ROOT / "docs" / "api.md")
    assert [name for name in (*fdl.__all__, *inspect.signature(fdl.Session).parameters) if name not in reference] == []
