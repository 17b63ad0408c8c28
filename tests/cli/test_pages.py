"""The commands that the docs show give the text and the pictures that the docs show."""

import re
import shlex
from pathlib import Path

import pytest
from PIL import Image

from mrope.cli.app import main

ROOT = Path(__file__).parents[2]
TEXT = "".join((ROOT / "docs" / name).read_text("utf-8") for name in ("cli.md", "guide.md"))
TRANSCRIPTS = dict(re.findall(r"```console\n\$ mrope (.+)\n([^`]+)```", TEXT))


@pytest.mark.parametrize("line", TRANSCRIPTS)
def test_a_transcript(line, capsys):
    assert main(shlex.split(line)) == 0
    assert capsys.readouterr().out.split() == TRANSCRIPTS[line].split()


@pytest.mark.parametrize("picture", re.findall(r"\]\((images/.+)\)", TEXT))
def test_a_picture_has_its_command(picture, tmp_path):
    (line,) = re.findall(rf"^mrope (.+ --plot docs/{picture}.*)", TEXT, re.MULTILINE)
    (tmp_path / "docs" / "images").mkdir(parents=True)
    assert main(shlex.split(line)) == 0
    # Not the pixels, which change with Matplotlib's fonts.
    with Image.open(tmp_path / "docs" / picture) as drawn, Image.open(ROOT / "docs" / picture) as shown:
        assert drawn.size == shown.size
