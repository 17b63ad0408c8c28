"""A GPU kernel is checked before its first use, and a faulty one changes no result."""

import pytest
import torch

from mrope import Rope
from mrope.rotary import kernels
from tests.rotary.oracle import SMALL, assert_rounded_once, check_both_passes, exact_pair, make, make_norm

pytestmark = pytest.mark.parametrize("device", ["triton"], indirect=True)
rope = Rope(SMALL)


@pytest.fixture
def gpu(device):
    from mrope.rotary.kernels import gpu

    gpu.first_use.passed.cache_clear()
    yield gpu
    gpu.first_use.passed.cache_clear()


@pytest.fixture
def plant(gpu, monkeypatch):
    """Have `fault(name, count, tensors)` run after each launch; `count` is that of the same `Kernel`."""
    launch = gpu.launches.Kernel.__call__

    def plant(fault):
        def faulty(kernel, *tensors):
            launch(kernel, *tensors)
            kernel.count = getattr(kernel, "count", 0) + 1
            fault(kernel.source.__name__, kernel.count, [x for x in tensors if x is not None])

        monkeypatch.setattr(gpu.launches.Kernel, "__call__", faulty)

    return plant


def spoil(x):
    x.view(-1)[-1] += 1


def fail():
    raise RuntimeError("too many resources requested for launch")


FAULTS = {
    "the table": lambda name, count, tensors: name == "tabulate" and spoil(tensors[-1]),
    "the last value of k": lambda name, count, tensors: name == "rotate" and spoil(tensors[-1]),
    "NaN": lambda name, count, tensors: name == "rotate" and tensors[-1].fill_(torch.nan),
    "a weight's gradient": lambda name, count, tensors: name == "reduce_weight_grad" and spoil(tensors[-1]),
    "the cached launcher alone": lambda name, count, tensors: count > 1 and spoil(tensors[-1]),
    "an error": lambda name, count, tensors: name == "rotate" and fail(),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_costs_one_warning_and_no_result(device, plant, fault):
    plant(FAULTS[fault])
    with pytest.warns(UserWarning, match="slower reference.*failed its check") as caught:  # noqa: PT031
        for length in (5, 5, 3):
            check_both_passes(rope, SMALL, *make(SMALL, device, tokens=(2, length)), make_norm(SMALL, device))
    assert sum("slower reference" in str(warning.message) for warning in caught) == 1
    assert rope.kernel(torch.ones(1, device=device)) == "reference"


def test_a_faulty_kernel_never_writes_in_place(device, plant):
    plant(FAULTS["the last value of k"])
    q, k, ids = make(SMALL, device)
    expected = exact_pair(SMALL, q, k, ids)
    with pytest.warns(UserWarning, match="1 of .* values are wrong"):
        rope(q, k, ids, inplace=True)
    assert_rounded_once((q, k), expected)


def test_unaligned_addresses_are_a_variant_of_their_own(device, plant):
    plant(lambda name, count, tensors: tensors[0].data_ptr() % 16 and spoil(tensors[-1]))
    q, k, ids = make(SMALL, device)
    rope(q, k, ids)
    moved = q.new_empty(q.numel() + 1)[1:].view_as(q).copy_(q)
    with pytest.warns(UserWarning, match="failed its check"):
        assert_rounded_once(rope(moved, k, ids), exact_pair(SMALL, q, k, ids))


def test_a_variant_is_checked_once_and_draws_no_random_numbers(device, plant):
    launched = []
    plant(lambda name, count, tensors: launched.append(name))
    short, long = make(SMALL, device), make(SMALL, device, tokens=(3, 11))
    state = torch.get_rng_state()
    rope(*short)
    assert launched == ["tabulate"] * 3 + ["rotate"] * 3
    assert torch.equal(torch.get_rng_state(), state)
    rope(*long)
    assert launched[6:] == ["tabulate", "rotate"]


def test_a_capture_neither_checks_nor_runs_an_unchecked_kernel(device, gpu, plant, monkeypatch):
    launched = []
    plant(lambda name, count, tensors: launched.append(name))
    inputs = make(SMALL, device)
    with monkeypatch.context() as patch:
        patch.setattr(gpu.first_use, "is_capturing", lambda device: True)
        assert_rounded_once(rope(*inputs), exact_pair(SMALL, *inputs))
    assert launched == []
    rope(*inputs)
    monkeypatch.setattr(gpu.first_use, "is_capturing", lambda device: True)
    rope(*inputs)
    assert launched[6:] == ["tabulate", "rotate"]


def test_a_full_card_is_not_held_against_the_kernel(device, plant):
    def run_out(*arguments):
        raise torch.OutOfMemoryError

    plant(run_out)
    with pytest.raises(torch.OutOfMemoryError):
        rope(*make(SMALL, device))
    assert not kernels.has_given_up(device)
