"""Each page's Python blocks run top to bottom, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(<!-- needs a checkpoint -->\n)?```python\n(.*?)```", re.DOTALL)


def blocks(page):
    return BLOCK.findall(page.read_text(encoding="utf-8"))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_code_runs(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for needs_a_checkpoint, source in blocks(page):
        code = compile(source, page.name, "exec")
        if not needs_a_checkpoint:
            exec(code, names)


def test_links_lead_to_files():
    targets = [
        page.parent / target
        for page in PAGES
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    ]
    assert targets
    assert [target for target in targets if not target.exists()] == []
