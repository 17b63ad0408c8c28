"""The rotation as a product of complex numbers in float64. It shares no code with the package."""

from dataclasses import replace

import torch

from mrope import QKNorm, Spec

QWEN3_VL = Spec.interleaved(128, (24, 20, 20), base=5e6)
SMALL = Spec.interleaved(16, (4, 2, 2))
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# What float32 arithmetic may cost, as a share of the largest value.
ARITHMETIC_ERROR = 1e-6


def exact(spec, x, ids, weight=None, eps=1e-6, offset=0.0):
    """`x` is [..., heads, dim] and `ids` is [3, ...]."""
    x, ids = x.cpu().double(), ids.cpu().double()
    if spec.stretch:
        spec = spec.at_length(ids.max().item() + 1)
    if spec.head_axes:
        rows = [0 * ids[0] if name == "-" else ids["thw".index(name)] for name in spec.head_axes]
        groups = zip(x.chunk(len(rows), -2), rows, strict=True)
        plain = replace(spec, head_axes="")
        return torch.cat([exact(plain, each, row[None], weight, eps, offset) for each, row in groups], -2)
    if weight is not None:
        x = x / (x.pow(2).mean(-1, keepdim=True) + eps).sqrt() * (weight.cpu().double() + offset)
    pairs = torch.arange(len(spec.axes))
    first, second = (pairs, pairs + len(pairs)) if spec.pairing == "half" else (2 * pairs, 2 * pairs + 1)
    angles = torch.stack(
        [ids[axis] * rate for axis, rate in zip(spec.axes, spec.frequencies, strict=True)], -1
    )
    turned = (
        torch.complex(x[..., first], x[..., second]) * spec.amplitude * torch.exp(1j * angles).unsqueeze(-2)
    )
    result = x.clone()
    result[..., first], result[..., second] = turned.real, turned.imag
    return result


def exact_pair(spec, q, k, ids, norm=None):
    if norm is None:
        return exact(spec, q, ids), exact(spec, k, ids)
    return tuple(
        exact(spec, x, ids, w, norm.eps, norm.offset) for x, w in ((q, norm.q_weight), (k, norm.k_weight))
    )


def assert_rounded_once(results, expected):
    """Each value is the exact one after float32 arithmetic and a single rounding to its dtype."""
    for result, wanted in zip(results, expected, strict=True):
        torch.testing.assert_close(
            result.detach().cpu().double(),
            wanted.detach(),
            rtol=torch.finfo(result.dtype).eps / 2,
            atol=ARITHMETIC_ERROR * wanted.abs().max().item() if wanted.numel() else 0,
        )


def make(spec, device="cpu", dtype=torch.float32, tokens=(2, 5), heads=(4, 2)):
    """Random q, k and ids, with t, h and w all different."""
    q, k = (torch.randn(*tokens, count, spec.head_dim).to(device, dtype) for count in heads)
    ids = torch.stack([torch.randint(low, low + 1000, tokens) for low in (0, 1000, 2000)])
    return q, k, ids.to(device)


def make_norm(spec, device="cpu", dtype=torch.float32, **options):
    return QKNorm(*(torch.randn(spec.head_dim).to(device, dtype) for _ in "qk"), **options)


def check_both_passes(rotate, spec, q, k, ids, norm=None):
    """Compare `rotate(q, k, ids, norm)`, and the gradient of each input, with the oracle."""
    leaves = [x.requires_grad_() for x in (q, k, *(norm or ())[:2])]
    doubles = [x.detach().cpu().double().requires_grad_() for x in leaves]
    expected = exact_pair(spec, *doubles[:2], ids, norm and QKNorm(*doubles[2:], *norm[2:]))
    results = rotate(q, k, ids, norm)
    assert [x.dtype for x in results] == [q.dtype, k.dtype]
    assert_rounded_once(results, expected)
    upstream = [torch.randn_like(x) for x in results]
    assert_rounded_once(
        torch.autograd.grad(results, leaves, upstream),
        torch.autograd.grad(expected, doubles, [x.cpu().double() for x in upstream]),
    )
