"""A patched model takes the same training step under FSDP2 as in one process.

    torchrun --standalone --nproc-per-node 2 -m examples.sharded_training

It uses one GPU per process when there are enough, and the CPU otherwise.
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import mrope
from examples import tiny


def make_batch(model, rank):
    """Rank 0 has one row. Each further rank has two more, which share their prompt."""
    row = tiny.sample(model, 3 + rank, (1, 4, 6), 2, (2, 6, 4), 4, seed=rank)
    batch = tiny.batch([row] * (1 + 2 * rank))
    batch["input_ids"][:, -3] = torch.arange(1, 2 + 2 * rank)
    return batch


def train_step(model, batches):
    """One step of plain SGD on the mean loss of `batches`."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        (model(**batch, labels=batch["input_ids"], use_cache=False).loss / len(batches)).backward()
    optimizer.step()


def compare_with_one_process(mesh):
    """For each weight: how far the sharded step moved it, and how far it ended from the stock model's."""
    stock, sharded = (tiny.model("qwen3_vl").to(mesh.device_type).train() for _ in range(2))
    start = {name: weight.detach().clone() for name, weight in stock.named_parameters()}
    batches = [make_batch(stock, rank) for rank in range(mesh.size())]
    train_step(stock, batches)

    mrope.patch(sharded)  # before sharding, which swaps classes as well
    for layer in (*sharded.model.visual.blocks, *sharded.model.language_model.layers, sharded):
        fully_shard(layer, mesh=mesh)
    train_step(sharded, [batches[mesh.get_rank()]])
    print(f"Rank {mesh.get_rank()} {mrope.describe(sharded).latest_call}.")

    ended = {name: weight.detach().full_tensor() for name, weight in sharded.named_parameters()}
    return {
        name: ((ended[name] - start[name]).abs().max().item(), (ended[name] - weight).abs().max().item())
        for name, weight in stock.named_parameters()
    }


def main():
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    dist.init_process_group("nccl" if on_gpus else "gloo")
    mesh = init_device_mesh("cuda" if on_gpus else "cpu", (dist.get_world_size(),))
    moved, apart = map(max, zip(*compare_with_one_process(mesh).values(), strict=True))
    if dist.get_rank() == 0:
        print(f"Weights moved by up to {moved:.1e}, and ended within {apart:.1e} of one stock process.")
    dist.barrier()  # gloo aborts a process that exits while its threads still hold tensors
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
