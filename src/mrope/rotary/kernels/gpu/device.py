"""The Triton kernels. Every size and stride is a run-time value, so a new length compiles nothing."""

import triton
import triton.language as tl

_STRIDES = [
    f"{tensor}_{axis}"
    for tensor in ("q", "k", "q_out", "k_out", "q_grad", "k_grad")
    for axis in ("batch", "seq", "head")
]


@triton.jit
def _locate(
    place: tl.tuple,
    q: tl.tensor, q_batch: tl.tensor, q_seq: tl.tensor, q_head: tl.tensor,
    k: tl.tensor, k_batch: tl.tensor, k_seq: tl.tensor, k_head: tl.tensor,
    STRIDE_UNIT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Where each head of a tile starts."""
    in_q, batch, step, head = place
    units = batch * tl.where(in_q, q_batch, k_batch) + step * tl.where(in_q, q_seq, k_seq)
    return tl.where(in_q, q, k) + (units + head * tl.where(in_q, q_head, k_head)) * STRIDE_UNIT


@triton.jit
def _halves(DIM: tl.constexpr, PAIRS: tl.constexpr, LANES: tl.constexpr) -> tl.tuple:
    """Each lane's two channels. Those that do not rotate are paired up too, so that all share one layout."""
    lane = tl.arange(0, LANES)
    if 2 * PAIRS == DIM:
        first, second = lane, lane + PAIRS
    else:
        # The compiler loses track of contiguity at a `where`. SPAN is the largest power of two in both sizes.
        SPAN: tl.constexpr = (PAIRS | DIM // 2) & -(PAIRS | DIM // 2)
        first = lane + tl.where(lane < PAIRS, 0, PAIRS)
        second = lane + tl.where(lane < PAIRS, PAIRS, DIM // 2)
        first = tl.max_contiguous(tl.multiple_of(first, SPAN), SPAN)
        second = tl.max_contiguous(tl.multiple_of(second, SPAN), SPAN)
    return first[None, :], second[None, :], lane[None, :] < DIM // 2


@triton.jit
def _load_heads(
    start: tl.tensor, live: tl.tensor,
    DIM: tl.constexpr, PAIRS: tl.constexpr, ADJACENT: tl.constexpr, LANES: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """For a column of heads: each pair's first and second channel."""
    if ADJACENT:
        channel = tl.arange(0, 2 * LANES)[None, :]
        both = tl.load(start + channel, live & (channel < DIM), other=0.0)
        a, b = tl.split(tl.reshape(both, (both.shape[0], LANES, 2)))
    else:
        first, second, used = _halves(DIM, PAIRS, LANES)
        a, b = tl.load(start + first, live & used, other=0.0), tl.load(start + second, live & used, other=0.0)
    return a.to(tl.float32), b.to(tl.float32)


@triton.jit
def _store_heads(
    start: tl.tensor, live: tl.tensor, a: tl.tensor, b: tl.tensor,
    DIM: tl.constexpr, PAIRS: tl.constexpr, ADJACENT: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    if ADJACENT:
        channel = tl.arange(0, 2 * LANES)[None, :]
        tl.store(start + channel, tl.reshape(tl.join(a, b), (a.shape[0], 2 * LANES)), live & (channel < DIM))
    else:
        first, second, used = _halves(DIM, PAIRS, LANES)
        tl.store(start + first, a, live & used)
        tl.store(start + second, b, live & used)


@triton.jit
def _rotate_pairs(
    a: tl.tensor, b: tl.tensor, cos: tl.tensor, sin: tl.tensor, DIM: tl.constexpr, PAIRS: tl.constexpr
) -> tl.tuple:
    new_a, new_b = a * cos - b * sin, b * cos + a * sin
    if 2 * PAIRS < DIM:
        rotates = tl.arange(0, a.shape[1])[None, :] < PAIRS
        new_a, new_b = tl.where(rotates, new_a, a), tl.where(rotates, new_b, b)
    return new_a, new_b


@triton.jit(do_not_specialize=["tokens", "seq", "table_rows", *_STRIDES])
def rotate(
    q: tl.tensor, k: tl.tensor, table: tl.tensor, q_weight: tl.tensor, k_weight: tl.tensor,
    q_grad: tl.tensor, k_grad: tl.tensor, q_out: tl.tensor, k_out: tl.tensor, partials: tl.tensor,
    tokens: tl.int32, seq: tl.int32, table_rows: tl.int32,
    sine_sign: tl.float32, eps: tl.float32, offset: tl.float32,
    q_batch: tl.int64, q_seq: tl.int64, q_head: tl.int64,
    k_batch: tl.int64, k_seq: tl.int64, k_head: tl.int64,
    q_out_batch: tl.int64, q_out_seq: tl.int64, q_out_head: tl.int64,
    k_out_batch: tl.int64, k_out_seq: tl.int64, k_out_head: tl.int64,
    q_grad_batch: tl.int64, q_grad_seq: tl.int64, q_grad_head: tl.int64,
    k_grad_batch: tl.int64, k_grad_seq: tl.int64, k_grad_head: tl.int64,
    STRIDE_UNIT: tl.constexpr, Q_GROUPS: tl.constexpr, K_GROUPS: tl.constexpr,
    GROUP: tl.constexpr, ROWS: tl.constexpr, PARTS: tl.constexpr,
    DIM: tl.constexpr, PAIRS: tl.constexpr, ADJACENT: tl.constexpr, LANES: tl.constexpr,
    NORM: tl.constexpr, BACKWARD: tl.constexpr,
    RUNS: tl.constexpr, SECOND_RUN: tl.constexpr, THIRD_RUN: tl.constexpr, FOURTH_RUN: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one group of heads, all in q or all in k, through tiles of ROWS // GROUP tokens.

    Where a head is cut into PARTS of LANES pairs, that many programs share a tile, each taking ROWS pieces
    that follow one another in memory.

    Strides count in STRIDE_UNIT elements, which tells the compiler how wide an access may be. Going backward,
    each program leaves its partial sum of the weight's gradient in its own row of `partials`.
    """
    # Neighbouring programs take the same tokens, so the table comes from memory once.
    group = tl.program_id(0) // PARTS % (Q_GROUPS + K_GROUPS)
    tile = tl.program_id(0) // (PARTS * (Q_GROUPS + K_GROUPS))
    in_q = group < Q_GROUPS
    row = tl.arange(0, ROWS)[:, None]
    if PARTS > 1:
        piece = tl.program_id(0) % PARTS * ROWS + row
        row, first_pair = piece // PARTS, piece % PARTS * LANES
        first_channel = first_pair * (2 if ADJACENT else 1)
        table += first_pair
    else:
        first_channel = 0
    head = tl.where(in_q, group, group - Q_GROUPS) * GROUP + row % GROUP
    pair = tl.arange(0, LANES)[None, :]
    if RUNS > 1:
        kv_head = tl.where(in_q, head * K_GROUPS // max(Q_GROUPS, 1), head)
        run = (kv_head >= SECOND_RUN).to(tl.int32) + (kv_head >= THIRD_RUN) + (kv_head >= FOURTH_RUN)
        table += run * PAIRS

    if NORM:
        weight = tl.where(in_q, q_weight, k_weight) + row * 0
        gain_a, gain_b = _load_heads(weight, row >= 0, DIM, PAIRS, ADJACENT, LANES)
        gain_a, gain_b = gain_a + offset, gain_b + offset
    if BACKWARD:
        partial_a, partial_b = tl.zeros_like(gain_a), tl.zeros_like(gain_b)

    TOKENS: tl.constexpr = ROWS // GROUP
    first = tile * TOKENS
    while first < tokens:
        token = first + row // GROUP
        live = token < tokens
        batch = (token.to(tl.uint32) // seq.to(tl.uint32)).to(tl.int32)
        step = token - batch * seq
        place = (in_q, batch.to(tl.int64), step.to(tl.int64), head.to(tl.int64))
        start = _locate(place, q, q_batch, q_seq, q_head, k, k_batch, k_seq, k_head, STRIDE_UNIT)
        a, b = _load_heads(start + first_channel, live, DIM, PAIRS, ADJACENT, LANES)
        if BACKWARD:
            start = _locate(
                place, q_grad, q_grad_batch, q_grad_seq, q_grad_head,
                k_grad, k_grad_batch, k_grad_seq, k_grad_head, STRIDE_UNIT,
            )  # fmt: skip
            grad_a, grad_b = _load_heads(start, live, DIM, PAIRS, ADJACENT, LANES)
        angle = table + (batch * table_rows + step).to(tl.int64) * (2 * RUNS * PAIRS) + pair
        cos = tl.load(angle, live & (pair < PAIRS), other=0.0)
        sin = tl.load(angle + RUNS * PAIRS, live & (pair < PAIRS), other=0.0) * sine_sign

        if NORM:
            mean_square = tl.sum(a * a + b * b, axis=1, keep_dims=True) * (1.0 / DIM)
            scale = tl.where(live, tl.rsqrt(mean_square + eps), 0.0)
            a, b = a * scale, b * scale
        if BACKWARD:
            grad_a, grad_b = _rotate_pairs(grad_a, grad_b, cos, -sin, DIM, PAIRS)
            partial_a, partial_b = partial_a + grad_a * a, partial_b + grad_b * b
            grad_a, grad_b = grad_a * gain_a, grad_b * gain_b
            along = tl.sum(grad_a * a + grad_b * b, axis=1, keep_dims=True) * (1.0 / DIM)
            a, b = (grad_a - a * along) * scale, (grad_b - b * along) * scale
        else:
            if NORM:
                a, b = a * gain_a, b * gain_b
            a, b = _rotate_pairs(a, b, cos, sin, DIM, PAIRS)

        start = _locate(
            place, q_out, q_out_batch, q_out_seq, q_out_head,
            k_out, k_out_batch, k_out_seq, k_out_head, STRIDE_UNIT,
        )  # fmt: skip
        _store_heads(start + first_channel, live, a, b, DIM, PAIRS, ADJACENT, LANES)
        first += tl.num_programs(0) // (PARTS * (Q_GROUPS + K_GROUPS)) * TOKENS

    if BACKWARD:
        only = tl.zeros((1, 1), tl.int64)
        partial_a, partial_b = tl.sum(partial_a, 0, keep_dims=True), tl.sum(partial_b, 0, keep_dims=True)
        start = partials + (only + tl.program_id(0)) * DIM
        _store_heads(start, only == 0, partial_a, partial_b, DIM, PAIRS, ADJACENT, LANES)


@triton.jit(do_not_specialize=["programs"])
def reduce_weight_grad(
    partials: tl.tensor, q_weight_grad: tl.tensor, k_weight_grad: tl.tensor, programs: tl.int32,
    Q_GROUPS: tl.constexpr, K_GROUPS: tl.constexpr,
    DIM: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """Sum the programs' partial sums in a fixed order; atomics would give other digits on each run."""
    channel = tl.program_id(0) // 2 * LANES + tl.arange(0, LANES)
    in_q = tl.program_id(0) % 2 == 0
    total = tl.zeros((ROWS, LANES), tl.float32)
    first = 0
    while first < programs:
        row = first + tl.arange(0, ROWS)[:, None]
        mine = (row < programs) & ((row % (Q_GROUPS + K_GROUPS) < Q_GROUPS) == in_q)
        total += tl.load(partials + row * DIM + channel[None, :], mine & (channel < DIM)[None, :], other=0.0)
        first += ROWS
    tl.store(tl.where(in_q, q_weight_grad, k_weight_grad) + channel, tl.sum(total, 0), channel < DIM)


@triton.jit(
    do_not_specialize=["tokens", "seq", "ids_row", "ids_batch", "ids_seq"],
    do_not_specialize_on_alignment=["ids"],
)
def tabulate(
    ids: tl.tensor, pair_rows: tl.tensor, rates: tl.tensor, table: tl.tensor,
    tokens: tl.int32, seq: tl.int32,
    ids_row: tl.int64, ids_batch: tl.int64, ids_seq: tl.int64, amplitude: tl.float32,
    PAIRS: tl.constexpr, LANES: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    pair = tl.arange(0, LANES)[None, :]
    live = (token < tokens) & (pair < PAIRS)
    rate = tl.load(rates + pair, pair < PAIRS, other=0.0)
    row = tl.load(pair_rows + pair, pair < PAIRS, other=0)
    position = tl.load(ids + row * ids_row + token // seq * ids_batch + token % seq * ids_seq, live, other=0)
    cycles = position.to(tl.float64) * rate
    # Dropping whole cycles in float64 leaves an angle small enough for float32.
    angle = (cycles - tl.floor(cycles + 0.5)).to(tl.float32) * 6.283185307179586
    out = table + token.to(tl.int64) * (2 * PAIRS) + pair
    tl.store(out, tl.cos(angle) * amplitude, live)
    tl.store(out + PAIRS, tl.sin(angle) * amplitude, live)
