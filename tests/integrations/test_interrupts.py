"""After Ctrl-C, a model and its cache are whole or unchanged, or the next call is an error."""

import sys
from contextlib import suppress
from pathlib import Path

import pytest

import mrope
import mrope.integrations
from examples import tiny
from tests.integrations.conversations import (
    CACHES,
    assert_rows_alone,
    feed_and_check,
    inputs_of,
    right_or_refused,
    turn,
)
from tests.integrations.models import IMAGE, TALL_IMAGE, assert_same, on_variant, patched, stock

PACKAGE = str(Path(mrope.integrations.__file__).parent)

pytestmark = pytest.mark.usefixtures("no_grad")


def interrupt(*_):
    raise KeyboardInterrupt


def run_until_line(stop, function, *args):
    """Interrupt `function` at the `stop`th line that it runs in the integration, and count those lines."""
    lines, before = 0, sys.gettrace()

    def trace(frame, event, _):
        nonlocal lines
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        lines += event == "line"
        return interrupt() if lines == stop else trace

    sys.settrace(trace)
    try:
        with suppress(KeyboardInterrupt):
            function(*args)
    finally:
        sys.settrace(before)
    return lines


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "qwen3_5"])
@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize("place", ["visual", "layers.0", "layers.0.mlp", "layers.1.mlp", "lm_head"])
def test_inside_a_forward_pass(family, kind, place):
    model = patched(family)
    first, second = turn(model, 2, IMAGE, 1), turn(model, 1, TALL_IMAGE, 1, seed=1)
    rows, cache = [first + second + turn(model, 3, seed=2)], CACHES[kind](model)
    expected = stock(family)(**inputs_of(model, rows)).logits
    feed_and_check(model, cache, rows, 0, len(first))
    module = next(module for name, module in model.named_modules() if name.endswith(place))
    with module.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(**inputs_of(model, rows, len(first), -3), past_key_values=cache)

    assert_same(model(**inputs_of(model, rows)).logits, expected)
    held = int(cache.get_seq_length())
    with right_or_refused():
        logits = model(**inputs_of(model, rows, held), past_key_values=cache).logits
        assert_rows_alone(model, logits, rows, held)


@pytest.mark.filterwarnings("ignore:.*stock scheme", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("build", "change"),
    [
        (stock, mrope.patch),
        (stock, lambda model: mrope.patch(model, "circlerope")),
        (lambda: on_variant("mrope-i"), lambda model: mrope.patch(model, "v2pe")),
        (lambda: on_variant("hope"), mrope.unpatch),
    ],
    ids=["patch", "patch onto a scheme", "change of scheme", "unpatch"],
)
def test_inside_patch(build, change):
    def state(model):
        logits = model(**tiny.sample(model, 2, IMAGE, 2)).logits
        return logits.tolist(), model.config.to_dict(), [type(module) for module in model.modules()]

    before, after = state(build()), state(change(build()))
    lines = run_until_line(None, change, build())
    for stop in range(lines, 0, -max(1, lines // 24)):
        model = build()
        run_until_line(stop, change, model)
        with right_or_refused():
            is_whole_or_unchanged = state(model) in (before, after)
            assert is_whole_or_unchanged, f"after {stop} of {lines} lines"
