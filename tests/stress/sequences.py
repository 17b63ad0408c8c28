"""Drawn sequences of calls on one cache. After each, every row equals a fresh prefill of that row alone."""

import copy
import pickle
import tempfile
import warnings
from collections import Counter
from functools import cache
from itertools import accumulate

import hypothesis
import torch
import transformers
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import mrope
from examples import tiny
from mrope.integrations import from_pretrained
from mrope.integrations.hf import pieces
from tests.integrations.conversations import (
    CACHES,
    Token,
    extended,
    feed_and_check,
    generate_and_check,
    inputs_of,
    is_recurrent,
    items_of,
    mixes_media,
    padded,
    prefill_alone,
    takes_video,
    turn,
    visible,
)
from tests.integrations.models import DEVICE, assert_same, cache_of, generate, joined, without

STEPS, MOST_ROWS = 6, 3
VARIANTS = ("mrope-i", "videorope", "circlerope", "v2pe", "vanilla", "mmrope", "interleaved", "chunked")
IMAGES, VIDEOS = [(1, 4, 6), (1, 6, 2), (1, 2, 2)], [(2, 2, 4), (4, 4, 2)]
WORD, WORDS = Token(2), 120  # Markers come after the words.
SIDES = st.sampled_from(["left", "right"])


def smallest(family):
    """One layer of each kind. Every expert and key is chosen, so that rounding can't flip a choice."""
    config = tiny.config(family)
    text, tower = config.get_text_config(), getattr(config, "vision_config", None)
    choices = {"num_experts": 2, "n_routed_experts": 2, "indexer_budget": 512}
    settings = {text.attribute_map.get(key, key): size for key, size in choices.items() if hasattr(text, key)}
    settings["num_hidden_layers"] = len(set(getattr(text, "layer_types", None) or [None]))
    return settings | {"vision": {key: 1 for key in ("depth", "num_hidden_layers") if hasattr(tower, key)}}


@cache
def unpatched(family):
    return tiny.model(family, **smallest(family)).to(DEVICE)


@cache
def built(family, scheme):
    model = copy.deepcopy(unpatched(family))
    if scheme == "yarn":
        scheme = mrope.load(model.config).scaled(mrope.YaRN(4, 32))
    return mrope.patch(model, scheme)


@cache
def reloaded(family, scheme):
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        built(family, scheme).save_pretrained(folder)
        return copy.deepcopy(from_pretrained(folder)).to(DEVICE)  # Its weights may be mapped from the file.


class Conversations(RuleBasedStateMachine):
    """`rows` are the conversations, padding included. The cache holds their first `fed` columns."""

    def __init__(self, family, counts):
        super().__init__()
        self.family, self.counts, self.is_text = family, counts, family in tiny.TEXT_FAMILIES
        self.prefills, self.turns = {}, 0
        self.piece_tokens = pieces.TOKENS[DEVICE]
        counts["sequences"] += 1

    def teardown(self):
        pieces.TOKENS[DEVICE] = self.piece_tokens

    @initialize(data=st.data(), rows=st.integers(1, MOST_ROWS), side=SIDES, in_pieces=st.booleans())
    def begin(self, data, rows, side, in_pieces):
        if in_pieces:
            pieces.TOKENS[DEVICE] = 5
        self.scheme = data.draw(st.none() | st.sampled_from(["yarn", *(() if self.is_text else VARIANTS)]))
        self.model = built(self.family, self.scheme)
        self.is_recurrent = is_recurrent(self.model)
        self.kind = data.draw(st.sampled_from(["made by the model", *CACHES]))
        self.cache = CACHES.get(self.kind, CACHES["dynamic"])(self.model)
        self.rows, self.fed, self.holds_unmasked_pads = [[]] * rows, 0, False
        self.media = [] if self.is_text else self.draw_media(data)
        self.add_turn(data, side)
        if self.kind == "made by the model":
            self.cache = cache_of(self.model(**self.inputs(0), **self.text_positions(0)))
            self.fed = self.width

    @property
    def width(self):
        return len(self.rows[0])

    def inputs(self, begin):
        return inputs_of(self.model, self.rows, begin)

    def prefill(self, _, row):
        """With one more word, so that a probe of a full cache needs no prefill of its own."""
        key = tuple(visible(row))
        if key not in self.prefills:
            logits = prefill_alone(built(self.family, self.scheme), [*key, WORD])
            self.prefills[key] = self.prefills[(*key, WORD)] = logits
        return self.prefills[key]

    def draw_media(self, data):
        if mixes_media(self.model):
            return IMAGES + VIDEOS + [tiny.Audio(3)] * hasattr(self.model.config, "audio_config")
        return data.draw(st.sampled_from([IMAGES, VIDEOS])) if takes_video(self.model) else IMAGES

    def add_turn(self, data, side):
        parts = st.integers(1, 4)
        if not self.is_text:
            parts |= st.sampled_from(self.media)
        turns = []
        for _ in self.rows:
            self.turns += 1
            tokens = turn(self.model, *data.draw(st.lists(parts, min_size=1, max_size=3)), seed=self.turns)
            if (
                tokens[-2:][0].item
                and tokens[-2].type
                and data.draw(st.booleans(), label="ends on a placeholder")
            ):
                tokens.pop()
            turns.append(tokens)
        if len(turns) > 1 and data.draw(st.booleans(), label="shared prefixes"):
            for index in range(1, len(turns)):
                shared = turns[data.draw(st.integers(0, index - 1), label="like row")]
                turns[index] = shared + turns[index] * data.draw(st.booleans(), label="goes on")
            self.counts["shared turns"] += 1
        if self.is_recurrent and (self.width or side == "right"):
            # Only the first turn's left padding leaves a recurrent state alone, so words fill the rest.
            turns = [[token if token.visible else WORD for token in row] for row in padded(turns, side)]
        self.rows = extended(self.rows, padded(turns, side))

    def cuts(self, columns, inside_pictures=True):
        """Those of `columns` that lie inside no sound, and on request inside no image or video either."""
        inside = set()
        for row in self.rows:
            for item in items_of(row):
                if not inside_pictures or "input_features" in item.inputs:
                    span = [index for index, token in enumerate(row) if token.item is item]
                    inside.update(range(span[0] + 1, span[-1] + 1))
        return [column for column in columns if column not in inside]

    def text_positions(self, begin, end=None, rows=None):
        """Like stock, a text model leaves it to the caller of `forward` to count past padding."""
        if not self.is_text:
            return {}
        mask = inputs_of(self.model, rows or self.rows, 0, end)["attention_mask"]
        return {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, begin:]}

    def feed(self, cache, rows, end):
        options = self.text_positions(self.fed, end, rows)
        feed_and_check(self.model, cache, rows, self.fed, end, self.prefill, **options)

    @rule(data=st.data(), side=SIDES, in_chunks=st.booleans())
    def forward(self, data, side, in_chunks):
        if self.fed == self.width or data.draw(st.booleans(), label="new turn"):
            self.add_turn(data, side)
        ends = self.cuts(range(self.width, self.fed, -1))
        if self.is_recurrent and not all(row[self.fed].visible for row in self.rows):
            ends = [end for end in ends if end > self.fed + 1]  # A lone pad would enter the state.
        end = data.draw(st.sampled_from(ends), label="chunk's end") if in_chunks else self.width
        self.feed(self.cache, self.rows, end)
        self.counts["chunks that end inside media"] += not self.cuts([end], inside_pictures=False)
        self.fed, self.holds_unmasked_pads = end, False
        self.counts["forward"] += 1

    def prompt(self, data):
        """What `generate` gets, in one of the three forms that it takes."""
        must = self.fed == self.width or not all(row[-1].visible for row in self.rows)
        if must or data.draw(st.booleans(), label="new turn"):
            self.add_turn(data, "left")
        whole, new = self.inputs(0), self.inputs(self.fed)
        tokens = {key: whole[key] for key in tiny.BY_TOKEN if key in whole}
        forms = {"whole": whole, "all tokens, new media": new | tokens, "new": new}
        return forms[data.draw(st.sampled_from(list(forms)))]

    @rule(data=st.data())
    def generate(self, data):
        inputs, count = self.prompt(data), len(self.rows)
        shortest = 3 if self.is_recurrent else 1  # A recurrent state can't forget the pads after an end.
        lengths = data.draw(
            st.lists(st.integers(shortest, 3), min_size=count, max_size=count), label="answers"
        )
        self.rows = generate_and_check(
            self.model, inputs, self.rows, lengths, self.prefill, past_key_values=self.cache
        )
        self.fed, self.holds_unmasked_pads = self.width - 1, max(lengths) - min(lengths) > 1
        self.counts["generate"] += 1
        self.counts["early ends"] += self.holds_unmasked_pads

    @precondition(lambda self: self.fed == 0 or self.can_resize())
    @rule(data=st.data())
    def beams(self, data):
        """On a copy: nothing tells which beams a search leaves in its cache."""
        inputs, cache, steps = self.prompt(data), copy.deepcopy(self.cache) if self.fed else None, []
        if cache is not None:
            cache.batch_repeat_interleave(2)

        def record(ids, scores):
            steps.append((ids[:, -2:].tolist(), scores.clone()))
            return scores

        options = {"num_beams": 2, "max_new_tokens": 3, "logits_processor": [record]}
        generate(self.model, inputs, past_key_values=cache, **options)
        answers, scores = steps[-1]
        for index, row in enumerate(self.rows):
            beam = 2 * index + 1
            expected = prefill_alone(self.model, row + list(map(Token, answers[beam])))[-1]
            assert_same(scores[beam], expected.log_softmax(0))
        self.counts["beams"] += 1

    def can_resize(self):
        """Only a dynamic cache of keys and values can be cropped, or change its number of rows."""
        return self.fed and self.kind != "static" and not self.is_recurrent

    @precondition(can_resize)
    @rule(data=st.data(), forget=st.booleans())
    def crop(self, data, forget):
        """What is cropped is fed again later, or forgotten so that something else follows."""
        length = data.draw(
            st.sampled_from(self.cuts(range(self.fed - 1, -1, -1), not forget)), label="length"
        )
        self.cache.crop(length - self.fed)
        self.fed = length
        if forget:
            self.rows = [row[:length] for row in self.rows]
        self.counts["crop"] += 1

    @rule(way=st.sampled_from(["copy", "deepcopy", "pickle"]))
    def duplicate(self, way):
        self.cache = (
            pickle.loads(pickle.dumps(self.cache)) if way == "pickle" else getattr(copy, way)(self.cache)
        )
        self.counts[way] += 1

    def move(self, method, order):
        getattr(self.cache, method)(torch.tensor(order, device=DEVICE))
        self.rows = [self.rows[index] for index in order]
        self.counts[method] += 1

    def draw_rows(self, data, fewest, most):
        return data.draw(
            st.lists(st.integers(0, len(self.rows) - 1), min_size=fewest, max_size=most), label="rows"
        )

    @precondition(lambda self: self.fed and len(self.rows) > 1)
    @rule(data=st.data())
    def reorder(self, data):
        self.move("reorder_cache", self.draw_rows(data, len(self.rows), len(self.rows)))

    @precondition(can_resize)
    @rule(data=st.data())
    def select(self, data):
        self.move("batch_select_indices", self.draw_rows(data, 1, MOST_ROWS))

    @precondition(lambda self: self.can_resize() and len(self.rows) < MOST_ROWS)
    @rule()
    def repeat(self):
        self.cache.batch_repeat_interleave(2)
        self.rows = [row for row in self.rows for _ in range(2)]
        self.counts["batch_repeat_interleave"] += 1

    @precondition(lambda self: self.fed)
    @rule()
    def reset(self):
        self.cache.reset()
        if self.cache.get_seq_length():  # Older releases zero a dynamic cache and keep its length.
            self.cache = CACHES["dynamic"](self.model)
        self.rows, self.fed, self.holds_unmasked_pads = [[]] * len(self.rows), 0, False
        self.counts["reset"] += 1

    @precondition(lambda self: all(map(visible, self.rows)))
    @rule(by_collator=st.booleans())
    def pack(self, by_collator):
        rows = [visible(row) for row in self.rows]
        samples = [inputs_of(self.model, [row]) for row in rows]
        if by_collator:
            batch = mrope.PackingCollator(self.model.config)(samples)
        else:
            batch, bounds = without(joined(*samples), "attention_mask"), [0, *accumulate(map(len, rows))]
            batch["positions"] = mrope.describe(self.model).scheme.positions(batch, cu_seqlens=bounds)
        expected = torch.cat([self.prefill(self.model, row)[: len(row)] for row in rows])
        assert_same(self.model(**batch).logits[0], expected)
        self.counts["pack"] += 1

    @precondition(lambda self: all(map(visible, self.rows)))
    @rule(data=st.data())
    def train(self, data):
        """On branches of the conversations. The gradient is the sum of those of each row alone."""
        rows = [visible(row) for row in self.rows]
        for _ in range(data.draw(st.integers(1, 3), label="branches")):
            row = data.draw(st.sampled_from(rows), label="of row")
            ends = [
                end for end in range(1, len(row) + 1) if not row[end - 1].item and row[end - 1].id < WORDS
            ]
            ends = [end for end in ends if not any(token.item in items_of(row[:end]) for token in row[end:])]
            prefix = row[: data.draw(st.sampled_from([*ends, len(row)]), label="after")]
            rows.append(prefix + turn(self.model, data.draw(st.integers(1, 3)), seed=len(rows)))
        weights = [self.model.get_input_embeddings().weight, *self.model.get_decoder().layers[0].parameters()]

        def gradient(batch):
            inputs = inputs_of(self.model, padded(batch, "right"))
            with torch.enable_grad():
                logits = self.model(**inputs, use_cache=False).logits[inputs["attention_mask"] == 1]
                found = torch.autograd.grad(logits.logsumexp(-1).sum() / 100, weights, materialize_grads=True)
            return torch.cat([x.flatten() for x in found])

        together = gradient(rows)
        self.counts["deduplicated steps"] += "every token" not in mrope.describe(self.model).latest_call
        assert_same(together, sum(gradient([row]) for row in rows))

    @precondition(lambda self: self.model is built(self.family, self.scheme))
    @rule()
    def save_and_load(self):
        self.model = reloaded(self.family, self.scheme)
        self.counts["save and load"] += 1

    @invariant()
    def a_copy_of_the_cache_goes_on_like_a_fresh_prefill(self):
        """The next column is fed to a copy, or the rest of the item that it is in."""
        if not self.fed:
            return
        rows = self.rows if self.fed < self.width else [[*row, WORD] for row in self.rows]
        end = self.cuts(range(self.fed + 1, len(rows[0]) + 1), inside_pictures=False)[0]
        self.feed(copy.deepcopy(self.cache), rows, end)

    @invariant()
    def next_position_is_that_of_each_row_alone(self):
        if self.is_text or not self.fed or self.holds_unmasked_pads or not self.cuts([self.fed], False):
            return
        scheme, rows = mrope.describe(self.model).scheme, [visible(row[: self.fed]) for row in self.rows]
        expected = [scheme.positions(inputs_of(self.model, [row])).next.item() if row else 0 for row in rows]
        assert_same(mrope.next_position(self.cache).double().cpu(), torch.tensor(expected).double())


def run(family, count, seed):
    """Check at least `count` sequences, and return how often each kind of step was taken."""
    counts = Counter()
    settings = hypothesis.settings(
        max_examples=count,
        stateful_step_count=STEPS,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
        report_multiple_bugs=False,
    )
    machine = hypothesis.seed(f"{family} {seed}")(lambda: Conversations(family, counts))
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`past_key_values` is deprecated")
        run_state_machine_as_test(machine, settings=settings)
    return counts
