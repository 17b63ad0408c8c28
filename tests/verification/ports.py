"""Rotations as a port would write them, with switches for the usual mistakes. Nothing here uses mrope."""

import torch

CHUNKED = "t" * 16 + "h" * 24 + "w" * 24
INTERLEAVED = "thw" * 20 + "tttt"


def table(base, pairs=64):
    return 1 / base ** (torch.arange(pairs, dtype=torch.float32) / pairs)


def port(
    axes=INTERLEAVED,
    base=5e6,
    *,
    frequencies=None,
    adjacent=False,
    amplitude=1.0,
    on_ids=lambda ids: ids,
    on_angles=lambda angles: angles,
    dtype=None,
):
    """fp32 angles, with tables and arithmetic in `dtype` or that of x. The defaults are Qwen3-VL's."""
    pairs = len(axes)
    frequencies = table(base, pairs) if frequencies is None else frequencies
    first = torch.arange(pairs) * (2 if adjacent else 1)
    second = first + (1 if adjacent else pairs)

    def rotate(x, ids):
        positions = on_ids(ids).float()[["thw".index(axis) for axis in axes]].permute(1, 2, 0)
        angles = on_angles(positions * frequencies.float()).float()[:, :, None]
        y = x.to(dtype or x.dtype, copy=True)
        cos, sin = ((amplitude * part).to(y.dtype) for part in (angles.cos(), angles.sin()))
        a, b = y[..., first], y[..., second]
        y[..., first], y[..., second] = a * cos - b * sin, b * cos + a * sin
        return y.to(x.dtype)

    return rotate


correct = port()
chunked = port(CHUNKED)


def place(batch, rate=2, key="second_per_grid_ts", times=None, advance=None, transposed=False):
    """Qwen2.5-VL's rule, token by token. `times` and `advance` replace two of its steps."""
    kinds = batch["mm_token_type_ids"][0].tolist()
    grids = {1: iter(batch.get("image_grid_thw", ())), 2: iter(batch.get("video_grid_thw", ()))}
    seconds, ids, cursor = iter(batch.get(key, ())), [], 0
    while len(ids) < len(kinds):
        if not (kind := kinds[len(ids)]):
            ids.append((cursor,) * 3)
            cursor += 1
            continue
        frames, height, width = (next(grids[kind]) // torch.tensor([1, 2, 2])).tolist()
        step = next(seconds) if kind == 2 else torch.tensor(0.0)
        when = (times or (lambda k, step: k * (step * rate)))(torch.arange(frames), step).long().tolist()
        cells = [(row, column) for row in range(height) for column in range(width)]
        cells = sorted(cells, key=lambda cell: cell[::-1]) if transposed else cells
        ids += [(cursor + time, cursor + row, cursor + column) for time in when for row, column in cells]
        cursor += (advance or max)(when[-1] + 1, height, width)
    return torch.tensor(ids).T[:, None]


def batched(batch, restart=False, offset=lambda ids: ids.max() + 1 - ids.shape[-1]):
    """`place` on each row of a padded batch, with deltas. With `restart`, each row reads the first timing."""
    mask, kinds = batch["attention_mask"].bool(), batch["mm_token_type_ids"]
    media = {key: iter(batch[key]) for key in batch if key.endswith(("_thw", "_ts"))}
    ids, deltas = torch.ones(3, *mask.shape, dtype=torch.long), []
    for row, real in enumerate(mask):
        if restart and "second_per_grid_ts" in batch:
            media["second_per_grid_ts"] = iter(batch["second_per_grid_ts"])
        own = place({**media, "mm_token_type_ids": kinds[row, real][None]})[:, 0]
        ids[:, row, real] = own
        deltas.append(offset(own))
    return ids, torch.stack(deltas)[:, None]


def answer_probe(probe, fn):
    """What a program would save for a position probe. It leaves out the batches that `fn` can't take."""
    outputs = {}
    for case in {name.split(".")[0] for name in probe}:
        result = fn({name.split(".")[1]: x for name, x in probe.items() if name.split(".")[0] == case})
        if isinstance(result, tuple):
            outputs |= {f"{case}.ids": result[0].int(), f"{case}.deltas": result[1]}
        elif "padded" not in case:
            outputs[f"{case}.ids"] = result.contiguous()
    return outputs
