"""Generated cases. Each kind takes a seeded `Random`, and says whether its input was answered or refused."""

import copy
import math
import traceback

import torch

import mrope
from mrope import QKNorm, Rope, Spec, YaRN
from mrope.schemes.families import FAMILIES
from tests.positions import prompts
from tests.rotary.oracle import DTYPES, assert_rounded_once, exact_pair

ANSWERED, REFUSED = "answered", "refused"
# Few specs, since each width and dtype compiles a kernel.
ROPES = [
    Rope(Spec.interleaved(16, (4, 2, 2))),
    Rope(Spec.cyclic(40, rotary_dim=18, pairing="adjacent", scaling=YaRN(4, 100))),
    Rope(Spec.axial(72, sections=(12, 12, 12))),
    Rope(Spec.by_head(16, "hw")),
]
JUNK = [
    None, True, -1, 0, 1, 2, 3, 64, 2**33, 10**400, 0.5, -0.0, 1e308, 1e-320, math.nan, math.inf,
    "", "8", "yarn", [], [0], [1, 2], [16, 24, 24], [-1, 33, 32], [[1]], [None] * 3, [1.5] * 64,
    {}, {"rope_type": "yarn"}, {1: 2},
]  # fmt: skip
SCALINGS = ("default", "linear", "dynamic", "yarn", "longrope", "llama3", "proportional")
TENSOR_FAULTS = [
    lambda x: x[..., :-1],
    lambda x: x[None],
    lambda x: x.flatten(),
    lambda x: torch.cat([x, x, x[:1]]),
    lambda x: x.to(torch.complex64),
    lambda x: x.bool(),
    lambda x: x.to("meta"),
    lambda x: x.float().to_sparse(),
    lambda x: x.tolist(),
    lambda x: None,
]


def outcome(call):
    """The result, or None for an error that we raised on purpose."""
    try:
        return call()
    except ValueError as error:
        origin = traceback.extract_tb(error.__traceback__)[-1]
        if not (origin.line.startswith("raise") and origin.filename.startswith(mrope.__path__[0])):
            raise
        return None


def scattered(random, x):
    """The same values, with their axes in any order in memory and gaps between them."""
    order = random.sample(range(x.dim()), x.dim()) if random.random() < 0.5 else range(x.dim())
    strides, size = [0] * x.dim(), 1
    for axis in reversed(order):
        strides[axis] = size * random.choice((1, 1, 1, 2))
        size = strides[axis] * max(x.shape[axis], 1) + random.choice((0, 0, 3))
    start = random.randrange(4)
    return x.new_full((start + size,), 7).as_strided(x.shape, strides, start).copy_(x)


def rotation(random, ropes=ROPES):
    torch.manual_seed(random.getrandbits(32))
    rope, dtype = random.choice(ropes), random.choice(DTYPES)
    dim, flat, heads_first = rope.spec.head_dim, random.random() < 0.3, random.random() < 0.4
    tokens = [random.choice((0, 1, 1, 2, 3, 5, 17)) for _ in range(1 if flat else 2)]
    heads = (
        (random.choice((2, 6)), 2) if rope.spec.head_axes else (random.randint(0, 5), random.randint(1, 3))
    )
    q, k = (torch.randn(*tokens, count, dim).to(dtype) for count in heads)
    ids = torch.randint(-(2**24), 2**24, (3, *tokens)) // random.choice((1, 2**12))
    ids = random.choice((ids, ids.int(), ids.float(), ids.double() / 3))
    norm = (
        QKNorm(*torch.randn(2, dim).to(dtype), offset=random.choice((0, 1)))
        if random.random() < 0.5
        else None
    )
    expected = exact_pair(rope.spec, q, k, ids, norm)

    def arranged(x):
        return x.transpose(-2, -3) if heads_first else x

    given = [scattered(random, x) for x in (arranged(q), arranged(k), ids, *(norm or ())[:2])]
    before, inplace, faulty = [x.clone() for x in given[:2]], random.random() < 0.3, random.random() < 0.25
    arguments = list(given)
    if faulty:
        at = random.randrange(len(given))
        arguments[at] = random.choice(TENSOR_FAULTS)(given[at])
    norm = norm and QKNorm(*arguments[3:], *norm[2:])
    results = outcome(lambda: rope(*arguments[:3], norm, heads_first, inplace))
    if results is None or not inplace:
        assert all(map(torch.equal, given, before))
    if results is None:
        assert faulty
        return REFUSED
    if faulty:  # The fault happened to give another valid call, as more heads do.
        assert [x.shape for x in results] == [x.shape for x in arguments[:2]]
    else:
        assert_rounded_once([arranged(x) for x in results], expected)
    return ANSWERED


def batch(random):
    def side():
        return 2 * random.randint(1, 4)

    def part():
        clip = prompts.Clip(random.randint(1, 5), side(), side(), 20 / random.randint(1, 100))
        return random.choice((random.randint(1, 5), prompts.Picture(side(), side()), clip))

    preset, left = random.choice(prompts.PRESETS), random.random() < 0.5
    rows = [[part() for _ in range(random.randint(1, 4))] for _ in range(random.randint(1, 3))]
    inputs = prompts.make_batch(preset, rows, left=left)
    inputs = prompts.without(inputs, random.choice(("mm_token_type_ids", "input_ids", "")))
    if random.random() < 0.5:
        return damaged_batch(random, preset, inputs)
    inputs = {key: random.choice((x, x.numpy())) for key, x in inputs.items()}
    starts = [random.choice((0, 2**40)) for _ in rows]
    positions = mrope.load(preset).positions(inputs, start=starts)
    for row, (prompt, start) in enumerate(zip(rows, starts, strict=True)):
        tokens, end = prompts.oracle(preset, prompt, start)
        real = torch.as_tensor(inputs["attention_mask"][row]).bool()
        assert positions.ids[:, row, real].tolist() == prompts.ids_of(tokens)
        assert positions.next[row] == end
    return ANSWERED


def damaged_batch(random, preset, inputs):
    shape, key = inputs["attention_mask"].shape, random.choice(list(inputs))
    if random.random() < 0.5:
        inputs[key] = random.choice(TENSOR_FAULTS)(inputs[key])
    else:
        inputs[key] = damaged(random, inputs[key].tolist())
    positions = outcome(lambda: mrope.load(preset).positions(inputs))
    if positions is None:
        return REFUSED
    assert positions.ids.shape[0] == 3
    assert positions.ids.numel() <= 9 * shape.numel()
    if not positions.ids.is_meta:
        assert ((positions.ids >= 0) & (positions.ids <= positions.next[:, None])).all()
    return ANSWERED


def config(random):
    rope = {
        "rope_type": random.choice(SCALINGS),
        "rope_theta": 1e6, "mrope_section": [24, 20, 20], "partial_rotary_factor": 1.0, "factor": 4.0,
        "original_max_position_embeddings": 4096, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "short_factor": [1.0] * 64, "long_factor": [2.0] * 64, "beta_fast": 32, "attention_factor": None,
    }  # fmt: skip
    text = {"head_dim": 128, "hidden_size": 1024, "num_attention_heads": 8, "max_position_embeddings": 16_384}
    vision = {"hidden_size": 1152, "num_heads": 16, "spatial_merge_size": 2, "tokens_per_second": 2}
    source = {
        "model_type": random.choice(sorted(FAMILIES)),
        "text_config": text | {"rope_parameters": rope},
        "vision_config": vision,
        "image_token_id": 5,
    }
    if random.random() < 0.3:
        source = mrope.load(random.choice(("qwen3-omni", "glm-4.1v"))).variant("circlerope").to_dict()
    for _ in range(random.randint(1, 2)):
        source = damaged(random, source)
    scheme = outcome(lambda: mrope.load(source if isinstance(source, dict) else {"model_type": source}))
    if scheme is None:
        return REFUSED
    assert mrope.load(scheme.to_dict()) == scheme
    assert all(map(math.isfinite, (*scheme.text.frequencies, scheme.text.amplitude)))
    return ANSWERED


def damaged(random, value):
    """With one entry, at any depth, dropped or replaced by junk."""
    if not isinstance(value, dict | list) or not value or random.random() < 0.05:
        return copy.deepcopy(random.choice(JUNK))
    key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
    nested = [key for key in value if isinstance(value[key], dict)] if isinstance(value, dict) else []
    if nested and random.random() < 0.6:
        key = random.choice(nested)
    if random.random() < 0.1:
        del value[key]
    else:
        value[key] = damaged(random, value[key])
    return value


KINDS = (rotation, batch, config)
