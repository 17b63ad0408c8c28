"""The rules that read markers: MiniCPM-V 4.7's canvases and GLM-Image's targets, against their classes."""

import random
from dataclasses import replace

import pytest
import torch

import mrope
from tests.schemes.stock import CANVAS_TOKENS, smallest_config, stock_model

IMAGE, VIDEO, OPEN, CLOSE, OPEN_SLICE, CLOSE_SLICE, NEWLINE = CANVAS_TOKENS.values()
WORD, START, END, PLACEHOLDER = 11, 16_384, 16_385, 167_855
CANVAS, GLM = (mrope.load(smallest_config(name)) for name in ("minicpmv4_7", "glm_image"))


def padded(rows, side):
    rows = [torch.tensor([(token, 1) for token in row]) for row in rows]
    ids, mask = torch.nn.utils.rnn.pad_sequence(rows, True, padding_side=side).unbind(2)
    return {"input_ids": ids, "attention_mask": mask}


def picture(chance, placeholder, sizes, merge):
    """A thumbnail and perhaps slices, as the processor writes them. Their sizes are added to `sizes`."""

    def crop(opening, closing, height, width):
        sizes.append([height * merge, width * merge])
        return [opening, *[placeholder] * (height * width), closing]

    tokens, sides = crop(OPEN, CLOSE, *chance.sample(range(1, 8), 2)), chance.sample(range(1, 6), 2)
    rows, columns = chance.randint(0, 3), chance.randint(1, 3)
    for row in range(rows):
        tokens += [NEWLINE] * (row > 0)
        for _ in range(columns):
            tokens += crop(OPEN_SLICE, CLOSE_SLICE, sides[0], sides[1] + (chance.random() < 0.2))
    return tokens


def canvas_batch(chance, merge=4):
    sizes, rows = {IMAGE: [], VIDEO: []}, []
    for _ in range(chance.randint(1, 3)):
        rows.append([WORD] * chance.choice([0, 3]))
        for placeholder in chance.choices([IMAGE, VIDEO], k=chance.randint(1, 4)):
            rows[-1] += picture(chance, placeholder, sizes[placeholder], merge)
            rows[-1] += chance.choice([[], [NEWLINE], [WORD], [NEWLINE, WORD, NEWLINE]])
    batch = padded(rows, chance.choice(["left", "right"]))
    batch["mm_token_type_ids"] = (batch["input_ids"] == IMAGE) + 2 * (batch["input_ids"] == VIDEO)
    keys = {IMAGE: "target_sizes", VIDEO: "target_sizes_videos"}
    return batch | {keys[kind]: torch.tensor(own) for kind, own in sizes.items() if own}


@pytest.mark.parametrize(("mode", "merge"), [(None, 4), ("4x", 2)])
def test_canvases_equal_the_models_own(mode, merge):
    model, chance = stock_model("minicpmv4_7"), random.Random(merge)
    assert mrope.load(model.config) == CANVAS
    for _ in range(40):
        batch = canvas_batch(chance, merge) | {"downsample_mode": mode}
        ids, deltas = model.get_rope_index(**batch)
        for given in (batch, batch | {"mm_token_type_ids": None}):
            positions = CANVAS.positions(given)
            torch.testing.assert_close((positions.ids, positions.deltas), (ids, deltas), rtol=0, atol=0)


def test_canvases_in_a_packed_row_and_from_a_start():
    batch = canvas_batch(random.Random(5))
    real, positions = batch["attention_mask"] == 1, CANVAS.positions(batch)
    bounds = [0, *real.sum(1).cumsum(0).tolist()]
    assert len(bounds) > 2
    packed = batch | {
        "input_ids": batch["input_ids"][real],
        "attention_mask": None,
        "mm_token_type_ids": None,
    }
    assert torch.equal(CANVAS.positions(packed, cu_seqlens=bounds).ids[:, 0], positions.ids[:, real])

    tokens, sizes = [OPEN, IMAGE, IMAGE, CLOSE, WORD], {"target_sizes": [[4, 8]]}
    whole = CANVAS.positions({"input_ids": [WORD] * 7 + tokens, **sizes})
    assert torch.equal(CANVAS.positions({"input_ids": tokens, **sizes}, start=7).ids, whole.ids[..., 7:])


ONE, SLICE = [OPEN, IMAGE, CLOSE], [OPEN_SLICE, IMAGE, CLOSE_SLICE]


@pytest.mark.parametrize(
    ("tokens", "crops", "message"),
    [
        (ONE, 0, "row 0: target_sizes must have a size for each crop; got none for token 1"),
        (ONE, 2, "got 1 too many"),
        ([OPEN, IMAGE, IMAGE, CLOSE], 1, "must have 1 tokens"),
        (ONE[:2], 1, "must stand between the markers"),
        (SLICE, 1, "must stand between the markers"),
        ([*ONE, WORD, *SLICE], 2, "must stand between the markers"),
        ([*ONE, *SLICE, *SLICE, NEWLINE, *SLICE], 4, "rows of one length"),
    ],
)
def test_a_canvas_that_no_processor_writes_is_refused(tokens, crops, message):
    with pytest.raises(ValueError, match=message):
        CANVAS.positions({"input_ids": tokens, "target_sizes": [[4, 4]] * crops})


def glm_batch(chance):
    grids, counts, rows = [], [], []
    for _ in range(chance.randint(1, 3)):
        sources, targets = chance.choice([(0, 2), (1, 1), (2, 1)])
        own = [[1, *chance.sample(range(1, 6), 2)] for _ in range(sources + targets)]
        rows.append([])
        for _, height, width in own[:sources]:  # Placeholders, or the ids that the model puts in their place.
            token = chance.choice([PLACEHOLDER, 77])
            rows[-1] += [*[WORD] * chance.randint(0, 3), START, *[token] * (height * width), END]
        rows[-1] += [*[WORD] * chance.randint(1, 5), START]
        grids, counts = grids + own, [*counts, len(own)]
    media = {"image_grid_thw": torch.tensor(grids), "images_per_sample": torch.tensor(counts)}
    return padded(rows, "left") | media


def test_the_prompt_and_the_images_to_generate_equal_the_models_own():
    model, chance = stock_model("glm_image"), random.Random(0)
    assert mrope.load(model.config) == GLM
    for _ in range(40):
        batch = glm_batch(chance)
        positions, length = GLM.positions(batch), batch["input_ids"].shape[1]
        assert torch.equal(positions.ids, model.get_rope_index(**batch)[0] * batch["attention_mask"])
        for row, expected in enumerate(model._cached_decode_position_ids):
            # The model fills shorter rows with the position of their closing marker.
            steps = int(expected[0].argmax()) + 1
            found = positions.window(length, length + steps + 2)[:, row]
            assert torch.equal(found[:, :steps], expected[:, :steps])
            assert torch.equal(found[:, steps:], expected[:, -1:] + torch.tensor([1, 2]))


def test_the_plan_follows_its_rows():
    positions = GLM.positions(glm_batch(random.Random(5)))
    length = positions.ids.shape[2]
    expected = positions.window(0, length + 60)
    assert torch.equal(positions.at(range(length + 60)), expected)
    assert torch.equal(positions.select([1, 0, 1]).window(0, length + 60), expected[:, [1, 0, 1]])
    kept = positions.keep(torch.arange(length).expand_as(positions.ids[0]) == length - 1)
    assert torch.equal(kept.window(1, 61), expected[..., length:])


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"input_ids": [WORD, START, 77], "image_grid_thw": [[1, 2, 2]]}, "positions.window"),
        ({"input_ids": [START, 77, END]}, "a grid for each of its 1 images; got 0"),
        ({"input_ids": [START, 77, END], "image_grid_thw": [[1, 2, 2]]}, "4 tokens expected, 1 found"),
        ({"input_ids": [[START], [START]], "image_grid_thw": [[1, 2, 2]]}, "images_per_sample must divide"),
        ({"input_ids": [START], "image_grid_thw": [[1, 2**14, 2**14]] * 2}, "at most"),
        ({"input_ids": [START], "attention_mask": [2]}, "0 or 1"),
        ({"mm_token_type_ids": [0, 0]}, "must hold input_ids"),
    ],
)
def test_images_that_do_not_match_their_grids_are_refused(batch, message):
    with pytest.raises(ValueError, match=message):
        GLM.positions(batch)


@pytest.mark.parametrize("scheme", [CANVAS, GLM, mrope.load({"model_type": "hy_v4_vl"})])
def test_the_rules_are_saved_and_traced(scheme):
    assert mrope.load(scheme.to_dict()) == scheme
    image = mrope.trace(scheme, [2, "grid:2x3", 2]).segments[1]
    assert image.ranges["w"][1] - image.ranges["w"][0] == 2


def test_rules_that_contradict_themselves_are_refused():
    with pytest.raises(ValueError, match="only special kind of media"):
        replace(GLM.rule, row_ends=True)
    with pytest.raises(ValueError, match="canvas_markers must hold 5"):
        replace(CANVAS.rule, canvas_markers=(1, 2))
    with pytest.raises(ValueError, match="layout must be None"):
        CANVAS.variant("videorope")
