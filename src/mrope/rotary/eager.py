"""Running on real memory. A call is checked and planned once per signature, so that repeats only launch."""

from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from mrope.rotary import allocator, internals, kernels
from mrope.rotary.checks import check_rotation, name_of
from mrope.rotary.kernels import angles, reference
from mrope.rotary.kernels.contract import (
    Backend,
    Inputs,
    Job,
    Launch,
    NormBackward,
    Options,
    Rotate,
    Strides,
    Tensors,
)
from mrope.rotary.memory import WriteGuard, check_backed, extents_of, is_plain

_MAX_PLANS = 1024
_plans: dict[tuple[object, ...], "Plan"] = {}
# A model's layers repeat one call, and comparing with the last is quicker than building a key.
_latest: dict[type[Inputs], dict[Options, "Plan"]] = defaultdict(dict)


class Plan:
    """All that follows from a call's options and its tensors' types, shapes and strides."""

    def __init__(self, inputs: Inputs, options: Options, inplace: bool) -> None:
        check_rotation(inputs, options)
        self.operation, self.options, self.inplace = type(inputs), options, inplace
        self.matches = internals.make_matcher(inputs)
        self.requires_grad = any(x.requires_grad for x in inputs)
        self.plain = all(map(is_plain, inputs))
        if inplace and self.plain:
            self.check_writable = WriteGuard(inputs).check
        self._extents = extents_of(inputs, [name_of(field) for field in inputs._fields])
        self._launch: Launch | None = None
        self._new_weight_grad: Callable[[], Tensor] | None = None
        self._needs_copies = self.has_launch = False
        backend = _select_backend(inputs) if self.plain else None
        if backend is None:
            return
        q, k = inputs.q, inputs.k
        outputs = (
            (q, k) if inplace else (torch.empty_like(q, device="meta"), torch.empty_like(k, device="meta"))
        )
        self._needs_copies = not inputs.table.is_contiguous() or any(
            x.stride(-1) != 1 or x.is_neg() for x in (*inputs, *outputs)
        )
        if self._needs_copies:
            return
        self._launch = backend.prepare(_describe(inputs, outputs, options, inplace))
        self.has_launch = True
        if isinstance(inputs, NormBackward):
            self._new_weight_grad = _allocator_like(inputs.q_weight, q.device, 0)
        largest = max(x.numel() * x.itemsize for x in outputs)
        self._new_q, self._new_k = (_allocator_like(x, q.device, largest) for x in outputs)

    def run(self, inputs: Tensors) -> Tensors:
        """Compute the results of plain tensors, unseen by autograd. They are in the operation's order."""
        check_backed(inputs, self._extents)
        launch = self._launch
        if launch is None:
            return self._run_indirectly(self.operation(*inputs))
        outputs = inputs[:2] if self.inplace else (self._new_q(), self._new_k())
        if self._new_weight_grad:
            outputs += (self._new_weight_grad(), self._new_weight_grad())
        launch(inputs, outputs)
        return outputs

    def _run_indirectly(self, inputs: Inputs) -> Tensors:
        if self._needs_copies:  # Kernels need each head's channels side by side.
            copies = tuple(x.clone(memory_format=torch.contiguous_format) for x in inputs)
            results = plan_for(self.operation, copies, self.options, False).run(copies)
        else:
            results = reference.run(inputs, self.options, direct=True)
        return (inputs.q.copy_(results[0]), inputs.k.copy_(results[1])) if self.inplace else results


def plan_for(operation: type[Inputs], tensors: Tensors, options: Options, inplace: bool) -> Plan:
    try:
        plan = _latest[operation][options]
        if plan.inplace is inplace and plan.matches(*tensors):
            return plan
    except (KeyError, TypeError):
        pass
    plan = _find_plan(operation(*tensors), options, inplace)
    if plan.plain:
        _latest[operation][options] = plan
    return plan


def _find_plan(inputs: Inputs, options: Options, inplace: bool) -> Plan:
    try:
        signatures = [
            (is_plain(x), x.shape, x.stride(), x.dtype, x.device, x.is_neg(), x.requires_grad) for x in inputs
        ]
        key = options, inplace, *signatures
        plan = _plans.get(key)
    except (AttributeError, RuntimeError, TypeError):
        check_rotation(inputs, options)  # names the argument that is no dense tensor
        raise
    if plan is None:
        if len(_plans) >= _MAX_PLANS:
            _plans.clear()
            _latest.clear()
        plan = _plans[key] = Plan(inputs, options, inplace)
    elif not plan.matches(*inputs):  # It is stricter than the key: it also tells autocast modes apart.
        plan.matches = internals.make_matcher(inputs)
    return plan


def tabulate(ids: Tensor, encoded: str) -> Tensor:
    """The float32 table of plain `ids`, by kernel where there is one."""
    check_backed((ids,), extents_of((ids,), ["ids"]))
    backend = kernels.select(ids.device, torch.float32)
    if backend is None or ids.numel() == 0:
        return angles.tabulate(ids, encoded, keep=True)
    constants = angles.kept_constants(encoded, ids.shape[0], ids.device, False)
    table = _table_allocator(ids.shape, constants.rows.shape[0], ids.device)()
    batched = (ids if ids.dim() == 3 else ids.unsqueeze(1)).resolve_neg()
    backend.tabulate(batched, constants.rows, constants.rates_for(ids), constants.amplitude, table)
    return table


@lru_cache(maxsize=256)
def _table_allocator(ids_shape: torch.Size, pairs: int, device: torch.device) -> Callable[[], Tensor]:
    table = torch.empty(*ids_shape[1:], 2, pairs, dtype=torch.float32, device="meta")
    return _allocator_like(table, device, table.nbytes)


def _allocator_like(x: Tensor, device: torch.device, largest: int) -> Callable[[], Tensor]:
    return allocator.prepare(tuple(x.shape), x.stride(), x.dtype, device, largest)


def _select_backend(inputs: Inputs) -> Backend | None:
    if inputs.q.numel() + inputs.k.numel() == 0:
        return None
    backends = [kernels.select(inputs.q.device, dtype) for dtype in {x.dtype for x in inputs}]
    return backends[0] if all(backends) else None


def _describe(inputs: Inputs, outputs: Tensors, options: Options, inplace: bool) -> Job:
    q, table = inputs.q, inputs.table
    (batch, seq, q_heads), q_strides = _as_batch_seq_heads(q, options)
    (_, _, k_heads), k_strides = _as_batch_seq_heads(inputs.k, options)
    strides = [q_strides, k_strides, *(_as_batch_seq_heads(x, options)[1] for x in outputs)]
    if isinstance(inputs, NormBackward):
        strides += [_as_batch_seq_heads(x, options)[1] for x in (inputs.q_grad, inputs.k_grad)]
    else:
        strides += [Strides(0, 0, 0)] * 2
    return Job(
        operation=type(inputs),
        options=options,
        device=q.device,
        dtype=q.dtype,
        weight_dtype=q.dtype if isinstance(inputs, Rotate) else inputs.q_weight.dtype,
        inplace=inplace,
        batch=batch,
        seq=seq,
        heads=(q_heads, k_heads),
        pairs=table.shape[-1] // (len(options.runs()) - 1),
        table_rows=seq if table.dim() == 4 and table.shape[0] > 1 else 0,
        strides=tuple(strides),
    )


def _as_batch_seq_heads(x: Tensor, options: Options) -> tuple[tuple[int, int, int], Strides]:
    """The sizes and strides of q or k, whichever of the accepted forms it has."""
    if x.dim() == 2:
        axes = [(x.shape[0], x.stride(0)), (x.shape[1] // options.head_dim, options.head_dim)]
    else:
        axes = list(zip(x.shape[:-1], x.stride()[:-1], strict=True))
    batch, seq, heads = [(1, 0), *axes][-3:]
    if options.heads_first:
        seq, heads = heads, seq
    # The stride of an axis with one element is arbitrary, and would only spoil the alignment.
    strides = Strides(*(stride if size > 1 else 0 for size, stride in (batch, seq, heads)))
    return (batch[0], seq[0], heads[0]), strides
