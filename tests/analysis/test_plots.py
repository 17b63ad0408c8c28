"""The figures hold the numbers that real rotations give, and are saved safely."""

from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib.colors import to_hex
from PIL import Image

import mrope
from mrope import Spec
from mrope.analysis import plots
from mrope.analysis.specs import COLOURS
from tests.verification.ports import INTERLEAVED, correct, table


def overlap(offsets, channels=slice(None)):
    """The cosine between a vector at the origin and its copies at `offsets`, from actual rotations."""
    x = torch.zeros(1, len(offsets), 1, 128)
    x[..., channels] = 1
    return torch.cosine_similarity(x, correct(x, torch.tensor(offsets).T[:, None]), dim=-1).flatten()


def test_periods():
    dots, strip = plots.periods("qwen3-vl").axes
    for name, line in zip("thw", dots.lines, strict=True):
        pairs = [pair for pair, axis in enumerate(INTERLEAVED) if axis == name]
        assert (list(line.get_xdata()), line.get_color()) == (pairs, COLOURS[name])
        np.testing.assert_allclose(line.get_ydata(), 2 * np.pi / table(5e6)[pairs].numpy(), rtol=1e-6)
    colours = [to_hex(cell / 255).upper() for cell in strip.images[0].get_array()[0]]
    assert colours == [COLOURS[axis] for axis in INTERLEAVED]


def test_similarity():
    for axis, panel in enumerate(plots.similarity("qwen3-vl", distance=40).axes):
        own = [channel for channel in range(128) if INTERLEAVED[channel % 64] == "thw"[axis]]
        offsets = [[step * (axis == each) for each in range(3)] for step in range(1, 41)]
        np.testing.assert_allclose(panel.lines[1].get_ydata(), overlap(offsets, own), atol=1e-6)


def test_frame():
    values = plots.frame("qwen3-vl", height=5, width=9).axes[0].images[0].get_array()
    offsets = [[0, row, column] for row in range(-2, 3) for column in range(-4, 5)]
    np.testing.assert_allclose(values, overlap(offsets).view(5, 9), atol=1e-6)


def test_ids():
    figure = plots.ids(mrope.place([mrope.Text(1), mrope.Image(2, 3)]))
    rows = [panel.lines[0].get_ydata().tolist() for panel in figure.axes]
    assert rows == [[0, 1, 1, 1, 1, 1, 1], [0, 1, 1, 1, 2, 2, 2], [0, 1, 2, 3, 1, 2, 3]]


def test_the_parts_of_a_trace_are_marked():
    top = plots.ids(mrope.trace("qwen2-vl", [1, "grid:2x3", 3, "grid:2x3x4"])).axes[0]
    assert [(span.get_x() + 0.5, span.get_width()) for span in top.patches] == [(1, 6), (10, 24)]
    assert [name.get_text().strip() for name in top.texts] == ["image", "text", "video"]


@pytest.mark.parametrize("draw", [plots.periods, plots.similarity, plots.frame])
def test_unusual_layouts_side_by_side(tmp_path, draw):
    models = {"heads": Spec.by_head(4, "th-"), "still": Spec.pattern(2, "-"), "tower": Spec.axial(8)}
    figure = draw(models)
    plots.save(figure, tmp_path / "figure.PNG")
    assert [each.get_title() for each in figure.axes[:3]] == [
        "heads: by head",
        "still: plain",
        "tower: axial",
    ]
    assert Image.open(tmp_path / "figure.PNG").format == "PNG"


def test_a_title_stays_text(tmp_path):
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        plots.save(plots.frame({"$\\oops{$ <b>\x1b[31m": "llama-2"}), tmp_path / "figure.svg")
    assert "$\\oops{$ <b>\\x1b[31m: plain" in ElementTree.parse(tmp_path / "figure.svg").getroot().itertext()


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def disk_is_full(descriptor):
        raise OSError(28, "No space left on device")

    (target := tmp_path / "photo.png").write_text("photo")
    figure = matplotlib.figure.Figure()
    with pytest.raises(ValueError, match="exists"):
        plots.save(figure, target)
    monkeypatch.setattr("os.fsync", disk_is_full)
    with pytest.raises(ValueError, match="No space left"):
        plots.save(figure, target, overwrite=True)
    assert (list(tmp_path.iterdir()), target.read_text()) == ([target], "photo")


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plots.similarity("qwen3-vl", 10**9), "distance must be"),
        (lambda: plots.frame("qwen3-vl", width=10**5), "width must be"),
        (lambda: plots.periods({}), "1 to 8 models"),
        (lambda: plots.ids(torch.zeros(3, 1, 4)), "must be Positions"),
    ],
)
def test_refusals(draw, message):
    with pytest.raises(ValueError, match=message):
        draw()
