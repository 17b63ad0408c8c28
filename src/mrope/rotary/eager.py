"""Running the kernels. A call is checked and planned once per signature, so that repeats only launch."""

import math
from functools import cache

import torch
from torch import Tensor, nn

from mrope.rotary import kernels, pages
from mrope.rotary.checks import NAMES, check_rotation
from mrope.rotary.kernels import reference
from mrope.rotary.kernels.contract import Job, Launch, Rotation, Strides, Tensors, decode_angles
from mrope.rotary.memory import WriteGuard, check_backed, span

PLAIN_TYPES = (Tensor, nn.Parameter)
_MAX_PLANS = 1024
_plans: dict[tuple[object, ...], "Plan"] = {}


class Plan:
    """All that follows from a call's options and its tensors' types, shapes and strides."""

    def __init__(self, inputs: Tensors, how: Rotation, inplace: bool) -> None:
        check_rotation(inputs, how)
        q, table = inputs[0], inputs[2]
        self.how, self.inplace = how, inplace
        self.plain = all(type(x) in PLAIN_TYPES for x in inputs) and not q.is_meta
        self.guard = WriteGuard(inputs) if inplace and self.plain else None
        self.spans = tuple(span(x) for x in inputs)
        single = all(x.dtype != torch.float64 for x in inputs) and q.numel() + inputs[1].numel() > 0
        weight_dtype = inputs[3].dtype if len(inputs) > 3 else None
        backend = kernels.select(q.device, q.dtype) if self.plain and single else None
        if weight_dtype and not kernels.select(q.device, weight_dtype):
            backend = None
        self.has_kernel = backend is not None
        self.launch: Launch | None = None
        large = pages.serves(q.device, max(x.numel() * x.itemsize for x in inputs[:2]))
        self.allocate = pages.empty_like if large else torch.empty_like
        if backend is None:
            return
        outputs = inputs[:2] if inplace else tuple(torch.empty_like(x, device="meta") for x in inputs[:2])
        if any(x.stride(-1) != 1 or x.is_neg() for x in (*inputs[:2], *inputs[3:], *outputs)):
            return
        if not table.is_contiguous() or table.is_neg():
            return
        shapes = [_as_batch_seq_heads(x, how) for x in (*inputs[:2], *outputs, *inputs[5:])]
        batch, seq, _ = shapes[0][0]
        job = Job(
            how=how,
            device=q.device,
            dtype=q.dtype,
            weight_dtype=weight_dtype,
            backward=len(inputs) > 5,
            inplace=inplace,
            batch=batch,
            seq=seq,
            heads=(shapes[0][0][2], shapes[1][0][2]),
            pairs=table.shape[-1] // (len(how.runs()) - 1),
            table_rows=seq if table.dim() == 4 and table.shape[0] > 1 else 0,
            strides=tuple(strides for _, strides in shapes),
        )
        self.launch = backend.prepare(job)

    def run(self, inputs: Tensors) -> Tensors:
        """Run the kernel, unseen by autograd. Inputs and outputs are those of `Launch`."""
        check_backed(NAMES, inputs, self.spans)
        if self.launch is None:
            return self._run_on_copies(inputs)
        q, k = inputs[0], inputs[1]
        outputs: Tensors = (q, k) if self.inplace else (self.allocate(q), self.allocate(k))
        if len(inputs) > 5:
            outputs += (torch.empty_like(inputs[3]), torch.empty_like(inputs[4]))
        self.launch(inputs, outputs)
        return outputs

    def _run_on_copies(self, inputs: Tensors) -> Tensors:
        """Kernels need each head's channels side by side."""
        copies = tuple(x.clone(memory_format=torch.contiguous_format) for x in inputs)
        outputs = plan_for(copies, self.how, False).run(copies)
        if self.inplace:
            return tuple(x.copy_(output) for x, output in zip(inputs, outputs, strict=False))
        return outputs


def plan_for(inputs: Tensors, how: Rotation, inplace: bool) -> Plan:
    try:
        key = (
            how,
            inplace,
            *[(type(x), x.shape, x.stride(), x.dtype, x.device, x.is_neg()) for x in inputs],
        )
        plan = _plans.get(key)
    except (AttributeError, RuntimeError, TypeError):
        check_rotation(inputs, how)  # names the argument that is no dense tensor
        raise
    if plan is None:
        if len(_plans) >= _MAX_PLANS:
            _plans.clear()
        plan = _plans[key] = Plan(inputs, how, inplace)
    return plan


def tabulate(ids: Tensor, angles: str) -> Tensor:
    """The float32 table of `ids`, by kernel where there is one."""
    backend = kernels.select(ids.device, torch.float32)
    if backend is None or ids.numel() == 0:
        return reference.tabulate(ids, angles)
    check_backed(("ids",), (ids,), (span(ids),))
    rates, amplitude, stretch = constants(angles, ids.shape[0], ids.device)
    if stretch:
        rates = torch.stack((rates[0] * reference.stretch_for(ids, *stretch), rates[1]))
    shape = (*ids.shape[1:], 2, rates.shape[1])
    if pages.serves(ids.device, 4 * math.prod(shape)):
        table = pages.empty(shape, torch.float32)
    else:
        table = torch.empty(*shape, dtype=torch.float32, device=ids.device)
    backend.tabulate((ids if ids.dim() == 3 else ids.unsqueeze(1)).resolve_neg(), rates, amplitude, table)
    return table


@cache  # never evicted, because a CUDA graph may hold the addresses
def constants(
    angles: str, id_rows: int, device: torch.device
) -> tuple[Tensor, float, tuple[int, float, Tensor] | None]:
    rows, turns, amplitude, stretch = decode_angles(angles, id_rows)
    rates = torch.tensor([turns, rows], dtype=torch.float64, device=device)
    return rates, amplitude, (stretch[0], stretch[1], rates.new_tensor(stretch[2:])) if stretch else None


def _as_batch_seq_heads(x: Tensor, how: Rotation) -> tuple[tuple[int, int, int], Strides]:
    """The sizes and strides of q or k, whichever of the accepted forms it has."""
    if x.dim() == 2:
        axes = [(x.shape[0], x.stride(0)), (x.shape[1] // how.head_dim, how.head_dim)]
    else:
        axes = list(zip(x.shape[:-1], x.stride()[:-1], strict=True))
    batch, seq, heads = [(1, 0), *axes][-3:]
    if how.heads_first:
        seq, heads = heads, seq
    # The stride of an axis with one element is arbitrary, and would only spoil the alignment.
    strides = Strides(*(stride if size > 1 else 0 for size, stride in (batch, seq, heads)))
    return (batch[0], seq[0], heads[0]), strides
