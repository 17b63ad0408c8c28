"""The Triton kernels. Every size and stride is a run-time value, so a new length compiles nothing."""

import triton
import triton.language as tl

_STRIDES = [
    f"{tensor}_{axis}"
    for tensor in ("q", "k", "q_out", "k_out", "q_grad", "k_grad")
    for axis in ("batch", "seq", "head")
]


@triton.jit
def _locate(place, q, q_batch, q_seq, q_head, k, k_batch, k_seq, k_head, STRIDE_UNIT: tl.constexpr):
    """Where each head of a tile starts."""
    in_q, batch, step, head = place
    units = batch * tl.where(in_q, q_batch, k_batch) + step * tl.where(in_q, q_seq, k_seq)
    return tl.where(in_q, q, k) + (units + head * tl.where(in_q, q_head, k_head)) * STRIDE_UNIT


@triton.jit
def _load_heads(
    start,
    live,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    ADJACENT: tl.constexpr,
    LANES: tl.constexpr,
    REST_LANES: tl.constexpr,
):
    """For a column of heads: each pair's first and second channel, and the channels that do not turn."""
    if ADJACENT:
        channel = tl.arange(0, 2 * LANES)[None, :]
        both = tl.load(start + channel, live & (channel < 2 * PAIRS), other=0.0).to(tl.float32)
        a, b = tl.split(tl.reshape(both, (both.shape[0], LANES, 2)))
    else:
        pair = tl.arange(0, LANES)[None, :]
        a = tl.load(start + pair, live & (pair < PAIRS), other=0.0).to(tl.float32)
        b = tl.load(start + PAIRS + pair, live & (pair < PAIRS), other=0.0).to(tl.float32)
    if REST_LANES:
        channel = 2 * PAIRS + tl.arange(0, REST_LANES)[None, :]
        rest = tl.load(start + channel, live & (channel < DIM), other=0.0).to(tl.float32)
    else:
        rest = tl.zeros((a.shape[0], 1), tl.float32)
    return a, b, rest


@triton.jit
def _store_heads(
    start,
    live,
    a,
    b,
    rest,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    ADJACENT: tl.constexpr,
    LANES: tl.constexpr,
    REST_LANES: tl.constexpr,
):
    if ADJACENT:
        channel = tl.arange(0, 2 * LANES)[None, :]
        tl.store(
            start + channel, tl.reshape(tl.join(a, b), (a.shape[0], 2 * LANES)), live & (channel < 2 * PAIRS)
        )
    else:
        pair = tl.arange(0, LANES)[None, :]
        tl.store(start + pair, a, live & (pair < PAIRS))
        tl.store(start + PAIRS + pair, b, live & (pair < PAIRS))
    if REST_LANES:
        channel = 2 * PAIRS + tl.arange(0, REST_LANES)[None, :]
        tl.store(start + channel, rest, live & (channel < DIM))


@triton.jit
def _mean(paired, rest, DIM: tl.constexpr, REST_LANES: tl.constexpr):
    total = tl.sum(paired, axis=1, keep_dims=True)
    if REST_LANES:
        total += tl.sum(rest, axis=1, keep_dims=True)
    return total * (1.0 / DIM)


@triton.jit(do_not_specialize=["tokens", "seq", "table_rows", *_STRIDES])
def rotate(
    q, k, table, q_weight, k_weight, q_grad, k_grad, q_out, k_out, shares,
    tokens: tl.int32, seq: tl.int32, table_rows: tl.int32,
    sine_sign: tl.float32, eps: tl.float32, offset: tl.float32,
    q_batch: tl.int64, q_seq: tl.int64, q_head: tl.int64,
    k_batch: tl.int64, k_seq: tl.int64, k_head: tl.int64,
    q_out_batch: tl.int64, q_out_seq: tl.int64, q_out_head: tl.int64,
    k_out_batch: tl.int64, k_out_seq: tl.int64, k_out_head: tl.int64,
    q_grad_batch: tl.int64, q_grad_seq: tl.int64, q_grad_head: tl.int64,
    k_grad_batch: tl.int64, k_grad_seq: tl.int64, k_grad_head: tl.int64,
    STRIDE_UNIT: tl.constexpr, Q_GROUPS: tl.constexpr, K_GROUPS: tl.constexpr,
    GROUP: tl.constexpr, ROWS: tl.constexpr,
    DIM: tl.constexpr, PAIRS: tl.constexpr, ADJACENT: tl.constexpr,
    LANES: tl.constexpr, REST_LANES: tl.constexpr,
    NORM: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """A program takes one group of heads, all in q or all in k, through tiles of ROWS // GROUP tokens.

    Strides count in STRIDE_UNIT elements, which tells the compiler how wide an access may be. Going backward,
    each program leaves its share of the weight's gradient in its own row of `shares`.
    """
    # Neighbouring programs take the same tokens, so the table comes from memory once.
    group = tl.program_id(0) % (Q_GROUPS + K_GROUPS)
    tile = tl.program_id(0) // (Q_GROUPS + K_GROUPS)
    in_q = group < Q_GROUPS
    row = tl.arange(0, ROWS)[:, None]
    head = tl.where(in_q, group, group - Q_GROUPS) * GROUP + row % GROUP
    pair = tl.arange(0, LANES)[None, :]

    if NORM:
        weight = tl.where(in_q, q_weight, k_weight) + row * 0
        gain_a, gain_b, gain_rest = _load_heads(weight, row >= 0, DIM, PAIRS, ADJACENT, LANES, REST_LANES)
        gain_a, gain_b, gain_rest = gain_a + offset, gain_b + offset, gain_rest + offset
    if BACKWARD:
        share_a, share_b, share_rest = tl.zeros_like(gain_a), tl.zeros_like(gain_b), tl.zeros_like(gain_rest)

    TOKENS: tl.constexpr = ROWS // GROUP
    first = tile * TOKENS
    while first < tokens:
        token = first + row // GROUP
        live = token < tokens
        batch = (token.to(tl.uint32) // seq.to(tl.uint32)).to(tl.int32)
        step = token - batch * seq
        place = (in_q, batch.to(tl.int64), step.to(tl.int64), head.to(tl.int64))
        start = _locate(place, q, q_batch, q_seq, q_head, k, k_batch, k_seq, k_head, STRIDE_UNIT)
        a, b, rest = _load_heads(start, live, DIM, PAIRS, ADJACENT, LANES, REST_LANES)
        if BACKWARD:
            start = _locate(
                place, q_grad, q_grad_batch, q_grad_seq, q_grad_head,
                k_grad, k_grad_batch, k_grad_seq, k_grad_head, STRIDE_UNIT,
            )  # fmt: skip
            grad_a, grad_b, grad_rest = _load_heads(start, live, DIM, PAIRS, ADJACENT, LANES, REST_LANES)
        angle = table + (batch * table_rows + step).to(tl.int64) * (2 * PAIRS) + pair
        cos = tl.load(angle, live & (pair < PAIRS), other=0.0)
        sin = tl.load(angle + PAIRS, live & (pair < PAIRS), other=0.0) * sine_sign

        if NORM:
            scale = tl.where(live, tl.rsqrt(_mean(a * a + b * b, rest * rest, DIM, REST_LANES) + eps), 0.0)
            a, b, rest = a * scale, b * scale, rest * scale
        if BACKWARD:
            grad_a, grad_b = grad_a * cos + grad_b * sin, grad_b * cos - grad_a * sin
            share_a, share_b, share_rest = (
                share_a + grad_a * a,
                share_b + grad_b * b,
                share_rest + grad_rest * rest,
            )
            grad_a, grad_b, grad_rest = grad_a * gain_a, grad_b * gain_b, grad_rest * gain_rest
            along = _mean(grad_a * a + grad_b * b, grad_rest * rest, DIM, REST_LANES)
            a, b, rest = (
                (grad_a - a * along) * scale,
                (grad_b - b * along) * scale,
                (grad_rest - rest * along) * scale,
            )
        else:
            if NORM:
                a, b, rest = a * gain_a, b * gain_b, rest * gain_rest
            a, b = a * cos - b * sin, b * cos + a * sin

        start = _locate(
            place, q_out, q_out_batch, q_out_seq, q_out_head,
            k_out, k_out_batch, k_out_seq, k_out_head, STRIDE_UNIT,
        )  # fmt: skip
        _store_heads(start, live, a, b, rest, DIM, PAIRS, ADJACENT, LANES, REST_LANES)
        first += tl.num_programs(0) // (Q_GROUPS + K_GROUPS) * TOKENS

    if BACKWARD:
        only = tl.zeros((1, 1), tl.int64)
        _store_heads(
            shares + (only + tl.program_id(0)) * DIM, only == 0,
            tl.sum(share_a, 0, keep_dims=True), tl.sum(share_b, 0, keep_dims=True), tl.sum(share_rest, 0, keep_dims=True),
            DIM, PAIRS, ADJACENT, LANES, REST_LANES,
        )  # fmt: skip


@triton.jit(do_not_specialize=["programs"])
def add_shares(
    shares, q_weight_grad, k_weight_grad, programs: tl.int32,
    Q_GROUPS: tl.constexpr, K_GROUPS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """Sum the programs' shares in a fixed order; atomics would give other digits on each run."""
    channel = tl.program_id(0) // 2 * LANES + tl.arange(0, LANES)
    in_q = tl.program_id(0) % 2 == 0
    total = tl.zeros((ROWS, LANES), tl.float32)
    first = 0
    while first < programs:
        row = first + tl.arange(0, ROWS)[:, None]
        mine = (row < programs) & ((row % (Q_GROUPS + K_GROUPS) < Q_GROUPS) == in_q)
        total += tl.load(shares + row * DIM + channel[None, :], mine & (channel < DIM)[None, :], other=0.0)
        first += ROWS
    tl.store(tl.where(in_q, q_weight_grad, k_weight_grad) + channel, tl.sum(total, 0), channel < DIM)


@triton.jit(
    do_not_specialize=["tokens", "seq", "ids_row", "ids_batch", "ids_seq"],
    do_not_specialize_on_alignment=["ids"],
)
def tabulate(
    ids, rates, table, tokens: tl.int32, seq: tl.int32,
    ids_row: tl.int64, ids_batch: tl.int64, ids_seq: tl.int64, amplitude: tl.float32,
    PAIRS: tl.constexpr, LANES: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    pair = tl.arange(0, LANES)[None, :]
    live = (token < tokens) & (pair < PAIRS)
    rate = tl.load(rates + pair, pair < PAIRS, other=0.0)
    row = tl.load(rates + PAIRS + pair, pair < PAIRS, other=0.0).to(tl.int32)
    position = tl.load(ids + row * ids_row + token // seq * ids_batch + token % seq * ids_seq, live, other=0)
    turns = position.to(tl.float64) * rate
    # Dropping whole turns in float64 leaves an angle small enough for float32.
    angle = (turns - tl.floor(turns + 0.5)).to(tl.float32) * 6.283185307179586
    out = table + token.to(tl.int64) * (2 * PAIRS) + pair
    tl.store(out, tl.cos(angle) * amplitude, live)
    tl.store(out + PAIRS, tl.sin(angle) * amplitude, live)
