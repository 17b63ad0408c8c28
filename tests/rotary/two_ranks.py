"""Checks that each of two gloo processes runs; `test_distributed` starts them."""

import itertools
from contextlib import redirect_stdout
from io import StringIO

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import mrope
from examples.sharded_training import compare_with_one_process
from mrope import Dynamic, QKNorm, Rope, Spec
from tests.rotary.oracle import SMALL, assert_rounded_once, check_both_passes, exact_pair, make, make_norm

rope = Rope(SMALL)
# How q, k and the ids are spread. None leaves the ids a plain tensor.
SPREADS = [
    (Shard(0), Shard(0), Shard(1)),
    (Shard(0), Shard(0), None),
    (Shard(1), Shard(1), Shard(2)),
    (Shard(1), Shard(1), Replicate()),
    (Shard(2), Shard(2), Replicate()),
    (Shard(2), Replicate(), None),
]


def dtensors_need_no_collective(mesh):
    for spread, heads_first in itertools.product(SPREADS, (False, True)):
        # Three rows and five tokens, so that the shards are uneven.
        q, k, ids = make(SMALL, tokens=(3, 5))
        doubles = [x.double().requires_grad_() for x in (q, k, *make_norm(SMALL)[:2])]
        expected = exact_pair(SMALL, *doubles[:2], ids, QKNorm(*doubles[2:]))
        expected_grads = torch.autograd.grad(expected, doubles, (q.double(), k.double()))

        placements = (*spread[:2], Replicate(), Replicate())
        leaves = [
            distribute_tensor(x.detach().float(), mesh, [p]) for x, p in zip(doubles, placements, strict=True)
        ]
        upstream = [x.clone() for x in leaves[:2]]
        leaves = [x.requires_grad_() for x in leaves]
        ids = distribute_tensor(ids, mesh, [spread[2]]) if spread[2] else ids
        axes = (1, 2) if heads_first else (1, 1)

        def step(leaves=leaves, ids=ids, upstream=upstream, axes=axes, heads_first=heads_first):
            # Not rope(...): the counter hooks module calls in a way that autograd.grad refuses.
            results = rope.forward(
                *(x.transpose(*axes) for x in leaves[:2]), ids, QKNorm(*leaves[2:]), heads_first
            )
            results = [x.transpose(*axes) for x in results]
            return *results, *torch.autograd.grad(results, leaves, upstream)

        with CommDebugMode() as collectives:
            watched = step()
        assert collectives.get_total_counts() == 0, spread
        for results in (watched, step()):
            assert [x.placements[0] for x in results[:2]] == list(spread[:2])
            assert_rounded_once([x.full_tensor() for x in results], (*expected, *expected_grads))


def plain_weights_and_shared_ids_work_beside_dtensors(mesh):
    def rotate(q, k, ids, norm):
        spread = [DTensor.from_local(x, mesh).redistribute(mesh, [Shard(0)]) for x in (q, k)]
        return [x.full_tensor() for x in rope(*spread, ids, norm)]

    q, k, ids = make(SMALL)
    check_both_passes(rotate, SMALL, q, k, ids[:, :1], make_norm(SMALL))


def spreads_that_cannot_work_are_refused(mesh):
    q, k, ids = make(SMALL)
    whole = distribute_tensor(k, mesh, [Replicate()])
    for spread, message in [
        (distribute_tensor(q, mesh, [Shard(3)]), "sharded by batch, sequence or head"),
        (DTensor.from_local(q, mesh, [Partial()]), "sharded by batch, sequence or head"),
        (distribute_tensor(q, mesh, [Shard(1)]), "k must be sharded over tokens as q is"),
        (q, "both be DTensors"),
    ]:
        with pytest.raises(ValueError, match=message):
            rope(spread, whole, ids)
    by_head = Rope(Spec.by_head(SMALL.head_dim, "thw"[: k.shape[2]]))
    with pytest.raises(ValueError, match="q cannot be sharded by head"):
        by_head(distribute_tensor(q, mesh, [Shard(2)]), whole, ids)
    with pytest.raises(ValueError, match="ids must be replicated when frequencies depend on length"):
        Rope(Spec.plain(8, scaling=Dynamic(2, 4))).table(distribute_tensor(ids, mesh, [Shard(2)]))


def rotating_shards_equals_sharding_the_rotated_whole(mesh):
    positions = mrope.place([mrope.Text(2), mrope.Image(2, 3), mrope.Text(4)])
    q, k, _ = make(SMALL, tokens=(1, 12))
    for zigzag in (False, True):
        ids, columns = positions.shard(mesh.get_rank(), mesh.size(), zigzag=zigzag)
        for part, whole in zip(
            rope(q[:, columns], k[:, columns], ids), rope(q, k, positions.ids), strict=True
        ):
            assert torch.equal(part, whole[:, columns])


def fsdp2_takes_the_step_of_one_process(mesh):
    with redirect_stdout(StringIO()) as printed:
        distances = compare_with_one_process(mesh)
    assert ["computed every token", "computed 40 of 102 tokens"][mesh.get_rank()] in printed.getvalue(), (
        printed.getvalue()
    )
    assert max(apart for _, apart in distances.values()) < 1e-6
    assert min(moved for name, (moved, _) in distances.items() if "q_norm" in name or "k_norm" in name) > 1e-4


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    for check in (
        dtensors_need_no_collective,
        plain_weights_and_shared_ids_work_beside_dtensors,
        spreads_that_cannot_work_are_refused,
        rotating_shards_equals_sharding_the_rotated_whole,
        fsdp2_takes_the_step_of_one_process,
    ):
        check(init_device_mesh("cpu", (2,)))
    print(f"rank {dist.get_rank()} passed")
    dist.barrier()
    dist.destroy_process_group()
