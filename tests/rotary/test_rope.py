"""Properties of the rotation, its place in autograd, and what it refuses."""

import copy
import math
import pickle
from functools import partial

import pytest
import torch
from torch.autograd.functional import hessian, jacobian
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention

from mrope import QKNorm, Rope, Spec
from mrope.rotary import eager, kernels
from mrope.spec import Dynamic
from tests.rotary.oracle import QWEN3_VL, SMALL, assert_rounded_once, exact_pair, make, make_norm

rope = Rope(SMALL)
THREE_AXES = [Spec.chunked(24, (2, 5, 5)), Spec.interleaved(24, (6, 3, 3)), Spec.cyclic(24)]


@pytest.mark.parametrize("spec", [*THREE_AXES, Spec.shared(24), Spec.axial(24)], ids=repr)
def test_scores_depend_only_on_relative_position(spec):
    q, k, ids = make(spec, heads=(2, 2))

    def scores(ids):
        return torch.einsum("bihd,bjhd->bhij", *Rope(spec)(q, k, ids))

    torch.testing.assert_close(scores(ids + torch.tensor([10**7, -333, 5]).view(3, 1, 1)), scores(ids))
    assert not torch.allclose(scores(ids * 2), scores(ids), atol=0.1)


@pytest.mark.parametrize("spec", THREE_AXES, ids=repr)
def test_text_reduces_to_1d_rope(spec):
    q, k, ids = make(spec)
    assert torch.equal(Rope(spec)(q, k, ids[:1].expand(3, -1, -1))[0], Rope(Spec.plain(24))(q, k, ids[:1])[0])


def test_ids_may_leave_out_the_axes_that_no_pair_reads():
    tower = Rope(Spec.axial(16))
    q, k, ids = make(SMALL)
    assert torch.equal(tower(q, k, ids[1:])[0], tower(q, k, ids)[0])


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("attend", [scaled_dot_product_attention, flex_attention])
def test_output_feeds_attention(real_device, attend):
    q, k, ids = make(SMALL, real_device)
    v = torch.randn_like(k).transpose(1, 2)
    result = attend(*rope(q.transpose(1, 2), k.transpose(1, 2), ids, heads_first=True), v, enable_gqa=True)
    q, k = exact_pair(SMALL, q, k, ids)
    weights = (torch.einsum("bihd,bjhd->bhij", q, k.repeat_interleave(2, 2)) / 4).softmax(-1)
    torch.testing.assert_close(result.cpu(), weights.float() @ v.cpu().repeat_interleave(2, 1))


def test_copies_rotate_alike():
    q, k, ids = make(SMALL)
    table = rope.table(ids)
    for twin, twin_table in (copy.deepcopy((rope, table)), pickle.loads(pickle.dumps((rope, table)))):
        assert torch.equal(twin(q, k, twin_table.to("cpu"))[0], rope(q, k, ids)[0])


def test_a_pickle_needs_only_the_spec():
    q, k, ids = make(SMALL)
    stored = Rope(SMALL)
    del stored._options, stored._heads_first_options
    assert_rounded_once(pickle.loads(pickle.dumps(stored))(q, k, ids), exact_pair(SMALL, q, k, ids))


def test_meta_tensors_give_shapes():
    q, k, ids = make(SMALL, "meta")
    assert [x.shape for x in rope(q, k, ids)] == [q.shape, k.shape]
    assert rope.kernel(q) == "reference"


def test_an_install_without_triton_uses_the_reference(monkeypatch):
    monkeypatch.setattr(kernels, "find_spec", lambda name: None)
    assert kernels._load.__wrapped__(torch.device("cuda", 0), torch.bfloat16) is None


@pytest.mark.parametrize("pairing", ["half", "adjacent"])
def test_gradcheck_in_float64(pairing):
    spec = Spec.cyclic(8, rotary_dim=6, pairing=pairing)
    q, k, ids = make(spec, dtype=torch.float64, tokens=(1, 2), heads=(2, 1))
    leaves = [x.requires_grad_() for x in (q, k, *make_norm(spec, dtype=torch.float64)[:2])]
    torch.testing.assert_close(Rope(spec)(q, k, ids), exact_pair(spec, q, k, ids), rtol=0, atol=1e-11)

    def rotate(q, k, *weights):
        return Rope(spec)(q, k, ids, QKNorm(*weights, offset=1.0))

    assert torch.autograd.gradcheck(rotate, leaves, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(rotate, leaves)


@pytest.mark.parametrize("normed", [False, True])
def test_double_backward(real_device, normed):
    def second_derivative(rotate, q, k, norm):
        q = q.detach().requires_grad_()
        (first,) = torch.autograd.grad(rotate(q, k, ids, norm)[0].sin().sum(), q, create_graph=True)
        return torch.autograd.grad(first.square().sum(), q)[0].float()

    q, k, ids = make(SMALL, real_device)
    norm = make_norm(SMALL, real_device) if normed else None
    expected = second_derivative(lambda *inputs: exact_pair(SMALL, *inputs), q.double(), k, norm)
    assert (second_derivative(rope, q, k, norm) - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("normed", [False, True])
def test_a_second_derivative_that_is_zero(real_device, normed):
    """The derivative of `abs` hands the backward pass a zero tensor, which has no memory."""

    def second_derivative(rotate, q):
        q = q.detach().requires_grad_()
        (first,) = torch.autograd.grad(rotate(q, k, ids, norm)[0].abs().sum(), q, create_graph=True)
        first.square().sum().backward()
        return q.grad.float()

    q, k, ids = make(SMALL, real_device)
    norm = make_norm(SMALL, real_device) if normed else None
    rope(torch.randn_like(q), k, ids, norm)
    expected = second_derivative(lambda *inputs: exact_pair(SMALL, *inputs), q.double())
    assert (second_derivative(rope, q) - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize("spec", [SMALL, Spec.by_head(8, "hw", pairing="adjacent", rotary_dim=4)], ids=repr)
def test_vectorized_jacobian_and_hessian(real_device, spec, normed):
    q, k, ids = make(spec, real_device, tokens=(2,))
    norm = make_norm(spec, real_device) if normed else None

    def ours(q):
        return Rope(spec)(q.flatten(1), k.flatten(1), ids, norm)[0].view_as(q)

    def theirs(q):
        return exact_pair(spec, q, k, ids, norm)[0]

    double = q.cpu().double()
    assert_rounded_once([jacobian(ours, q, vectorize=True)], [jacobian(theirs, double)])
    expected = hessian(lambda q: theirs(q).sin().sum(), double)
    found = hessian(lambda q: ours(q).sin().sum(), q, vectorize=True)
    assert (found.cpu() - expected).norm() < 1e-5 * expected.norm()


def zero_tensor(x):
    """A view, so that its address is not even null."""
    return torch._efficientzerotensor((2, *x.shape), dtype=x.dtype)[1]


def escaped_from_grad(x):
    escaped = []
    torch.func.grad(lambda one: escaped.append(x + 0 * one.to(x.dtype)) or one)(torch.ones(()))
    return escaped[0].detach() if x.is_floating_point() else escaped[0]


@pytest.mark.parametrize("name", ["q", "k", "ids", "q_weight", "k_weight"])
@pytest.mark.parametrize("disguise", [zero_tensor, escaped_from_grad, torch._to_functional_tensor])
def test_a_tensor_without_memory_of_its_own_reaches_no_kernel(disguise, name):
    def call(rotate, q, k, ids, **weights):
        return rotate(q, k, ids, QKNorm(**weights))

    given = dict(
        zip(("q", "k", "ids", "q_weight", "k_weight"), (*make(SMALL), *make_norm(SMALL)), strict=False)
    )
    call(rope, **given)  # so that there is a plan for these shapes
    results = call(rope, **given | {name: disguise(given[name])})
    if disguise is zero_tensor:
        given[name] = torch.zeros_like(given[name])
    results = [torch._from_functional_tensor(x) if torch._is_functional_tensor(x) else x for x in results]
    assert_rounded_once([x + torch.zeros(()) for x in results], call(partial(exact_pair, SMALL), **given))


def test_a_repeated_call_notices_each_change_of_its_inputs():
    q, k, ids = make(SMALL, tokens=(4, 4), heads=(4, 4))
    norm = make_norm(SMALL)
    for changed in (q.transpose(0, 1), torch._neg_view(q), q[:, :, :3], torch.nn.Parameter(q)):
        rope(q, k, ids, norm)
        assert_rounded_once(rope(changed, k, ids, norm), exact_pair(SMALL, changed, k, ids, norm))
    for other in (
        None,
        norm._replace(eps=0.0),
        norm._replace(offset=1.0),
        make_norm(SMALL, dtype=torch.half),
    ):
        assert_rounded_once(rope(q, k, ids, other), exact_pair(SMALL, q, k, ids, other))
    with torch.inference_mode():
        assert rope(q, k, ids, other)[0].is_inference()
    with pytest.raises(ValueError, match="must be float32"):
        rope(q.view(torch.int32), k, ids, other)


def test_torch_func(real_device):
    q, k, ids = make(SMALL, real_device)
    norm = make_norm(SMALL, real_device)
    rows = torch.func.vmap(lambda q, k, ids: rope(q, k, ids, norm), (0, 0, 1))(q, k, ids)
    assert_rounded_once(rows, exact_pair(SMALL, q, k, ids, norm))
    ours, theirs = (lambda q: rope(q, k, ids, norm)[0]), (lambda q: exact_pair(SMALL, q, k, ids, norm)[0])
    for derive in (torch.func.jacrev, torch.func.jacfwd):
        assert_rounded_once([derive(ours)(q)], [derive(theirs)(q.cpu().double())])


def test_backward_keeps_only_the_table_and_with_a_norm_the_inputs():
    q, k, ids = make(QWEN3_VL)
    table, norm = Rope(QWEN3_VL).table(ids), make_norm(QWEN3_VL)
    for each, expected in ((None, [table.values]), (norm, [q, k, table.values, *norm[:2]])):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda x: x):
            Rope(QWEN3_VL)(q.requires_grad_(), k.requires_grad_(), table, each)
        assert [x.data_ptr() for x in kept] == [x.data_ptr() for x in expected]


def test_a_frozen_side_stays_frozen():
    q, k, ids = make(SMALL)
    assert [x.requires_grad for x in rope(q.requires_grad_(), k, ids)] == [True, False]


@pytest.mark.parametrize("side", [0, 1])
def test_autograd_notices_in_place_use(real_device, side):
    q, k, ids = make(SMALL, real_device)
    loss = ((q, k)[side] * torch.ones((), requires_grad=True, device=real_device)).sum()
    rope(q, k, ids, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_nothing_is_written_when_autograd_forbids_half_of_it():
    q, k, ids = make(SMALL)
    before = q.clone()
    with pytest.raises(ValueError, match=r"cannot overwrite k.*leaf"):
        rope(q, k.requires_grad_(), ids, inplace=True)
    assert torch.equal(q, before)


def freed(x):
    view = x.repeat(2, *[1] * (x.dim() - 1))[len(x) :]
    view.untyped_storage().resize_(0)
    return view


Q, K, IDS = make(SMALL)
NORM = make_norm(SMALL)
BAD_CALLS = {
    "q must be a torch.Tensor; got ndarray": {"q": Q.numpy()},
    "k must be a torch.Tensor; got NoneType": {"k": None},
    "q must be a dense tensor; got torch.sparse_coo": {"q": Q.to_sparse()},
    "k must be a dense tensor; got a nested": {"k": torch.nested.as_nested_tensor(K, layout=torch.jagged)},
    "q must be float32, bfloat16.*int64": {"q": Q.long()},
    "k must have q's dtype": {"k": K.half()},
    "k must be on q's device": {"k": K.to("meta")},
    "table must be on q's device": {"table": IDS.to("meta")},
    r"q must be \[batch=2, seq=5, heads, dim=16\].*got \(2, 5, 4, 8\)": {"q": Q[..., :8]},
    r"q must be \[batch=2, heads, seq=5, dim=16\]": {"heads_first": True},
    r"k must be .*got \(2, 4, 2, 16\)": {"k": K[:, :4]},
    r"q must be .*got \(1, 5, 4, 16\)": {"q": Q[:1]},
    r"q must be \[batch, seq=1,": {"table": IDS[:, :1, :1]},
    "k must have q's batch": {"k": K[:1], "table": IDS[:, :1]},
    r"q must be .* or \[tokens=5, heads \* 16\]": {"q": torch.ones(5, 40), "k": K[0], "table": IDS[:, 0]},
    r"q must be \[tokens=1,": {"q": Q[0], "k": K[0], "table": IDS[:, 0, :1]},
    r"3 rows \(t, h, w\); got shape \(4, 2, 5\)": {"table": torch.cat((IDS[:1], IDS))},
    r"3 rows \(t, h, w\); got shape \(1, 2, 5\)": {"table": IDS[:1]},
    "must hold integers, float32 or float64": {"table": IDS.bfloat16()},
    "must not require grad": {"table": IDS.float().requires_grad_()},
    "must be a torch.Tensor; got tuple": {"table": (Q, K)},
    "made for another spec": {"table": Rope(Spec.chunked(16, (4, 2, 2))).table(IDS)},
    "at most 1073741824 tokens": {"table": IDS[:, :, :1].expand(3, 2, 2**33)},
    "at most 65536 heads": {"q": Q[:, :, :1].expand(2, 5, 2**33, 16)},
    "norm must be a QKNorm": {"norm": True},
    r"k_weight must have shape \(16,\)": {"norm": NORM._replace(k_weight=torch.ones(8))},
    "k_weight must have q_weight's dtype": {"norm": NORM._replace(k_weight=torch.ones(16).half())},
    "eps must be a finite number, 0 or more": {"norm": NORM._replace(eps=-1)},
    "offset must be a finite number": {"norm": NORM._replace(offset=math.nan)},
    "q reaches past the end of its storage": {"q": freed(Q)},
    "q_weight reaches past the end": {"norm": NORM._replace(q_weight=freed(NORM.q_weight))},
    "ids reaches past the end": {"table": freed(IDS)},
    "q and k not to overlap": {"k": Q[:, :, 1:3], "inplace": True},
    "q and norm.q_weight not to overlap": {"norm": NORM._replace(q_weight=Q[1, 2, 3]), "inplace": True},
    "each element of k at its own address": {"k": K[:, :, :1].expand(2, 5, 2, 16), "inplace": True},
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_calls_are_refused_and_change_nothing(message):
    before = Q.clone()
    with pytest.raises(ValueError, match=message):
        rope(**{"q": Q, "k": K, "table": IDS} | BAD_CALLS[message])
    assert torch.equal(Q, before)


def test_overlap_is_checked_on_each_call_of_a_known_shape():
    q, _, ids = make(SMALL)
    rope(q, q.clone(), ids, inplace=True)
    with pytest.raises(ValueError, match="overlap"):
        rope(q, q, ids, inplace=True)


@pytest.mark.usefixtures("fresh_plans")  # Plans that another test left would spare these their own.
def test_plans_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(eager, "_MAX_PLANS", 4)
    for length in range(20, 30):
        rope(*make(SMALL, tokens=(1, length)))
    assert len(eager._plans) <= 4


@pytest.mark.parametrize(
    ("heads", "message"), [((4, 4), "k must have 2 heads"), ((3, 2), "q must have a multiple of 2 heads")]
)
def test_whole_heads_must_match_the_spec(heads, message):
    spec = Spec.by_head(16, "hw")
    with pytest.raises(ValueError, match=message):
        Rope(spec)(*make(spec, heads=heads))


def test_shift_refuses_frequencies_that_depend_on_length():
    _, k, ids = make(SMALL)
    with pytest.raises(ValueError, match="at_length"):
        Rope(Spec.plain(16, scaling=Dynamic(2, 100))).shift(k, ids)
