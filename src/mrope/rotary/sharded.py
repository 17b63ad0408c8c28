"""DTensor inputs. Heads never meet, so each rank rotates what it holds and nothing is sent."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from mrope.rotary.kernels import angles
from mrope.rotary.kernels.contract import Forward, NormRotate, Options, Tensors


def tabulate(ids: Tensor, encoded: str, tabulate_local: Callable[[Tensor], Tensor]) -> Tensor:
    ids = cast(DTensor, ids)
    if angles.decode(encoded).scaling and any(placement.is_shard() for placement in ids.placements):
        raise ValueError("ids must be replicated when frequencies depend on length; or use Spec.at_length")
    placements: list[Placement] = []
    for placement in ids.placements:
        if not (placement.is_replicate() or (type(placement) is Shard and placement.dim > 0)):
            raise ValueError(f"ids must be replicated, or sharded by batch or sequence; got {ids.placements}")
        placements.append(Shard(placement.dim - 1) if isinstance(placement, Shard) else placement)
    local = tabulate_local(ids.to_local())
    whole = local.new_empty(*ids.shape[1:], *local.shape[-2:], device="meta")
    return _assemble(local, ids.device_mesh, placements, whole)


def rotate(
    inputs: Forward, options: Options, rotate_local: Callable[[Tensors], Tensors]
) -> tuple[Tensor, Tensor]:
    q, k = inputs.q, inputs.k
    if not (isinstance(q, DTensor) and isinstance(k, DTensor) and q.device_mesh == k.device_mesh):
        raise ValueError("q and k must both be DTensors on one mesh when any input is a DTensor")
    mesh = q.device_mesh
    by_token = _token_placements("q", q, options)
    if _token_placements("k", k, options) != by_token:
        raise ValueError(f"k must be sharded over tokens as q is, {q.placements}; got {k.placements}")
    table = inputs.table
    if table.dim() == 4 and table.shape[0] < q.shape[0]:
        by_token = [Replicate() if placement.is_shard(0) else placement for placement in by_token]

    local = [q.to_local(), k.to_local(), _place(table, mesh, by_token).to_local()]
    normed = [(q, inputs.q_weight), (k, inputs.k_weight)] if isinstance(inputs, NormRotate) else []
    for x, weight in normed:
        # A rank that holds some of the heads or tokens finds its part of the weight's gradient.
        partial = [Partial() if placement.is_shard() else placement for placement in x.placements]
        local.append(_place(weight, mesh, [Replicate()] * mesh.ndim).to_local(grad_placements=partial))
    q_out, k_out = rotate_local(tuple(local))
    return _assemble(q_out, mesh, list(q.placements), q), _assemble(k_out, mesh, list(k.placements), k)


def _token_placements(name: str, x: DTensor, options: Options) -> list[Placement]:
    """How the table must be spread for `x`."""
    if x.dim() == 2:
        table_dims: dict[int, int | None] = {0: 0, 1: None}
    else:
        seq, heads = (x.dim() - 2, x.dim() - 3) if options.heads_first else (x.dim() - 3, x.dim() - 2)
        table_dims = {0: 0, seq: x.dim() - 3, heads: None}
    placements: list[Placement] = []
    for placement in x.placements:
        if not (placement.is_replicate() or (type(placement) is Shard and placement.dim in table_dims)):
            raise ValueError(
                f"{name} must be replicated, or sharded by batch, sequence or head; got {x.placements}"
            )
        dim = table_dims[placement.dim] if isinstance(placement, Shard) else None
        if options.head_axes and placement.is_shard() and dim is None:
            raise ValueError(f"{name} cannot be sharded by head when each head reads its own axis")
        placements.append(Replicate() if dim is None else Shard(dim))
    return placements


def _place(x: Tensor, mesh: DeviceMesh, placements: list[Placement]) -> DTensor:
    """A plain tensor counts as the whole, the same on every rank; cutting it up is local."""
    if not isinstance(x, DTensor):
        x = DTensor.from_local(x, mesh, run_check=False)
    # Even a redistribution that moves nothing would sum partial gradients going backward.
    return x if list(x.placements) == placements else x.redistribute(mesh, placements)


def _assemble(local: Tensor, mesh: DeviceMesh, placements: list[Placement], whole: Tensor) -> DTensor:
    stride = torch.empty_like(torch.empty_strided(whole.shape, whole.stride(), device="meta")).stride()
    return DTensor.from_local(local, mesh, placements, run_check=False, shape=whole.shape, stride=stride)
