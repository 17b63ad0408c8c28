"""Large CPU outputs reuse memory, and never memory that somebody still holds."""

import io
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mrope import Rope
from mrope.rotary import allocator
from tests.rotary.oracle import QWEN3_VL, assert_rounded_once, check_both_passes, exact_pair, make, make_norm

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
rope = Rope(QWEN3_VL)


def empty(count):
    return allocator.prepare((count,), (1,), torch.int32, torch.device("cpu"), 4 * count)()


@pytest.fixture(autouse=True)
def empty_pool():
    allocator._pool.clear()


def large():
    return make(QWEN3_VL, tokens=(1, 1031), heads=(16, 1))


def test_both_passes_on_a_block_that_was_used_before():
    for _ in range(2):
        check_both_passes(rope, QWEN3_VL, *large(), make_norm(QWEN3_VL))


def test_a_large_table():
    inputs = make(QWEN3_VL, tokens=(1, 16_400), heads=(1, 1))
    assert_rounded_once(rope(*inputs), exact_pair(QWEN3_VL, *inputs))


def test_an_output_is_an_ordinary_tensor():
    q, k, ids = large()
    out, _ = rope(q.requires_grad_().transpose(1, 2), k.transpose(1, 2), ids, heads_first=True)
    assert out.stride() == q.transpose(1, 2).stride()
    assert out.untyped_storage().nbytes() == q.nbytes
    out.mul_(2).sum().backward()
    torch.save(out, saved := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(saved.getvalue())), out)


@pytest.mark.parametrize(
    "hold", [lambda x: x[0, -1], torch.Tensor.detach, torch.Tensor.untyped_storage, torch.Tensor.__dlpack__]
)
def test_a_block_is_reused_only_after_its_last_holder(hold):
    inputs = large()
    out, _ = rope(*inputs)
    address, holder = out.data_ptr(), hold(out)
    del out
    other, _ = rope(*inputs)
    assert other.data_ptr() != address
    del holder
    assert rope(*inputs)[0].data_ptr() == address
    assert len(allocator._pool) == 2


def test_an_output_can_be_resized():
    inputs = large()
    out, _ = rope(*inputs)
    before = out.flatten().clone()
    assert torch.equal(out.resize_(3 * len(before))[: len(before)], before)
    assert out.fill_(2).min() == 2
    out.untyped_storage().resize_(0)
    del out
    assert torch.equal(rope(*inputs)[0].flatten(), before)


@pytest.mark.parametrize("change", [torch.Tensor.share_memory_, torch.Tensor.numpy])
def test_a_storage_that_its_holder_changed_is_not_reused(change):
    change(empty(2**21))
    storage = empty(2**21).untyped_storage()
    assert storage.resizable()
    assert not storage.is_shared()


def test_little_is_kept():
    held = [empty(2**21) for _ in range(6)]
    assert len(allocator._pool) == 4
    held += [empty(count) for count in (100 << 20, 40 << 20, 200 << 20)]
    assert [block.nbytes for block in allocator._pool] == [160 << 20]


def test_no_two_threads_get_one_block():
    def hold(mark):
        for _ in range(300):
            block = empty(2**21)
            block[0] = mark
            os.sched_yield()
            assert block[0] == mark

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(hold, range(8)))


def test_a_forked_child_writes_its_own_copy():
    block = empty(2**21).numpy()
    block[0] = 1
    if (child := os.fork()) == 0:
        block[0] = 2
        os._exit(0)
    os.waitpid(child, 0)
    assert block[0] == 1


def test_an_impossible_size_is_an_error():
    with pytest.raises(RuntimeError, match="allocate"):
        empty(2**58)
