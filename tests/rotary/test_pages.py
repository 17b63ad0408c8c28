"""Large CPU outputs reuse memory, and never memory that somebody still holds."""

import io
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mrope import Rope
from mrope.rotary import pages
from tests.rotary.oracle import QWEN3_VL, assert_rounded_once, check_both_passes, exact_pair, make, make_norm

pytestmark = pytest.mark.skipif(not pages.serves(torch.device("cpu"), 2**30), reason="needs Linux")
rope = Rope(QWEN3_VL)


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
    "hold", [lambda x: x[0, -1], torch.Tensor.numpy, torch.Tensor.untyped_storage, torch.Tensor.__dlpack__]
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


def test_a_block_that_was_marked_as_free_and_the_few_that_are_kept():
    blocks = [pages.empty((2**23,), torch.float32) for _ in range(6)]
    del blocks
    assert len(pages._idle) == 4
    assert pages.empty((2**23,), torch.float32).fill_(3).min() == 3


def test_no_two_threads_get_one_block():
    def hold(mark):
        for _ in range(300):
            block = pages.empty((2**21,), torch.int32)
            block[0] = mark
            os.sched_yield()
            assert block[0] == mark

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(hold, range(8)))


def test_a_forked_child_writes_its_own_copy():
    block = pages.empty((2**21,), torch.int32).numpy()
    block[0] = 1
    if (child := os.fork()) == 0:
        block[0] = 2
        os._exit(0)
    os.waitpid(child, 0)
    assert block[0] == 1


def test_an_impossible_size_is_an_error():
    with pytest.raises(torch.OutOfMemoryError):
        pages.empty((2**60,), torch.float32)
