"""The manual's examples run, and its links lead somewhere."""

import re
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def examples(page):
    return list(re.finditer(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M))


@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType(f"manual_{page.stem}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for block in examples(page):
        lines_above = "\n" * block.string.count("\n", 0, block.start(1))
        exec(compile(lines_above + block[1], page, "exec"), vars(module))


def test_links():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#\s]+\.\w+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if page.name not in readme] == []
