"""The figures hold the numbers that real rotations give, and are saved safely."""

import tracemalloc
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
    colours = [to_hex(cell).upper() for cell in strip.images[0].get_array()[0]]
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


@pytest.mark.parametrize("model", ["qwen2.5-vl", "qwen3-vl"])
def test_a_long_video_has_an_overview_and_three_frames(model):
    trace = mrope.trace(model, ["grid:2x2", 500, "grid:384x9x16", 8])
    rows = trace.positions.ids[:, 0].numpy()
    overview, *zoomed = plots.ids(trace).axes
    for values, line in zip(rows, overview.lines, strict=False):
        starts, extremes = line.get_xdata()[::2], line.get_ydata().reshape(-1, 2)
        assert extremes.tolist() == [[min(part), max(part)] for part in np.split(values, starts[1:])]
    assert overview.lines[3].get_slope() == 1

    tokens = zoomed[0].lines[0].get_xdata()
    t, h, w = (panel.lines[0].get_ydata() for panel in zoomed)
    assert np.array_equal([t, h, w], rows[:, tokens])
    assert (np.unique(t, return_counts=True)[1] > 100).sum() == 3
    assert (h[:144] - h[0]).tolist() == np.arange(9).repeat(16).tolist()
    assert (w[:144] - w[0]).tolist() == list(range(16)) * 9
    marked = overview.patches[0]
    assert (marked.get_x(), marked.get_x() + marked.get_width()) == (tokens[0], tokens[-1])
    assert [name.get_text().strip() for name in zoomed[0].texts] == ["video"]


def test_the_zoomed_view_leaves_out_the_text_around_an_image():
    figure = plots.ids(mrope.place([mrope.Text(300), mrope.Image(4, 5), mrope.Text(300)]))
    assert list(figure.axes[1].lines[0].get_xdata()) == list(range(300, 320))


@pytest.mark.parametrize("model", ["qwen3-vl", "llama-2"])
def test_long_text_has_only_the_overview(model):
    (overview,) = plots.ids(mrope.trace(model, [5000])).axes
    assert overview.lines[0].get_ydata()[[0, -1]].tolist() == [0, 4999]


@pytest.mark.parametrize("part", ["grid:3000x26x46", "grid:2048x2048"])
def test_millions_of_tokens_are_drawn_with_few_points(part):
    trace = mrope.trace("qwen2.5-vl", [part])
    tracemalloc.start()
    try:
        figure = plots.ids(trace)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < trace.positions.ids.nbytes / 2
    assert max(len(line.get_xdata()) for panel in figure.axes for line in panel.lines) <= 4096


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
