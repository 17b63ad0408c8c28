"""Each page's Python blocks run top to bottom, and its links lead somewhere."""

import re
from functools import partial
from pathlib import Path

import pytest

import mrope
from examples import common

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# transformers looks for a folder before it asks the hub, so small random checkpoints can take these names.
STAND_INS = {"Qwen/Qwen3-VL-2B-Instruct": "qwen3_vl", "Qwen/Qwen2.5-VL-3B-Instruct": "qwen2_5_vl"}


def blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture
def users_folder(checkpoint, monkeypatch, tmp_path):
    """The checkpoints and the media that the pages name."""
    monkeypatch.chdir(tmp_path)
    Path("Qwen").mkdir()
    for name, family in STAND_INS.items():
        Path(name).symlink_to(checkpoint(family))
    common.read_image().save("photo.jpg")
    with common.video_file(None, seconds=6) as clip:
        Path("talk.mp4").write_bytes(clip.read_bytes())
    monkeypatch.setattr(mrope, "convert", partial(mrope.convert, steps=2, examples=8))


@pytest.mark.hub
@pytest.mark.usefixtures("users_folder")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_code_runs(page):
    names = {"__name__": "__main__"}
    for source in blocks(page):
        assert not re.search(r"(from|import) examples", source), "users do not have `examples`"
        exec(compile(source, page.name, "exec"), names)


@pytest.mark.hub
@pytest.mark.usefixtures("users_folder")
@pytest.mark.filterwarnings("error::FutureWarning")
def test_our_own_calls_of_a_model_use_nothing_deprecated():
    exec(blocks(ROOT / "docs/tasks/follow-a-stream.md")[0], {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
