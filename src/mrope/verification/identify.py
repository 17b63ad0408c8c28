"""`identify`: from the outputs on the probe back to a `Spec`."""

from dataclasses import dataclass

import numpy as np
import torch

from mrope.analysis.formatting import format_list
from mrope.analysis.specs import channels
from mrope.spec import AXIS_NAMES, UNROTATED, Pairing, Spec
from mrope.verification.exact import exact_spec
from mrope.verification.probe import MAX_POSITION, Array, Probe, RotateFunction

# What a correct implementation may be off by.
_MOST_NOISE = 2**-6  # Of a length: a table, a product and a sum, each rounded to bf16.
_LEAST_NOISE = 2**-22  # Of an angle, in radians: a GPU's fast sine.
_FP32_ANGLE = 2**-21  # As a share of the angle: an fp32 product, reduced to one circle in fp32.


class NotARotation(ValueError):
    """The function does something that no `Spec` describes."""


@dataclass(frozen=True)
class Measurement:
    """What the probe shows of an implementation."""

    spec: Spec
    uncertainty: Array  # How far each frequency may be from the true one, given the noise.
    noise: float  # The largest relative error in a pair's length, which reveals the outputs' precision.
    drift: float  # The largest gap between an angle and the one that `spec` gives, in radians.
    lost_from: int | None  # The nearest position at which that gap is more than fp32 explains.


def identify(
    fn: RotateFunction,
    head_dim: int,
    *,
    heads: int = 2,
    max_position: int = MAX_POSITION,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
) -> Spec:
    """Recover the `Spec` of `fn(x, ids)` from one call, or raise `NotARotation`.

    `x` is `[1, seq, heads, head_dim]` in `dtype`, and `ids` is int64 `[3, 1, seq]`, up to `max_position`.
    If a round base and scaling give the measured frequencies, the spec has their exact table and `origin`.

    >>> rope = mrope.Rope(Spec.chunked(16, (4, 2, 2)))
    >>> identify(lambda x, ids: rope(x, x, ids)[0], head_dim=16).axes
    (0, 0, 0, 0, 1, 1, 2, 2)
    """
    probe = Probe(head_dim, heads, max_position)
    measured = measure(probe, probe.run(fn, dtype, device))
    return exact_spec(measured.spec, measured.uncertainty, measured.noise)


def measure(probe: Probe, output: Array) -> Measurement:
    if not np.isfinite(output).all():
        token = int(np.argwhere(~np.isfinite(output))[0, 0])
        raise NotARotation(f"the output at position {_position(probe, token)} is NaN or infinite")
    pairing, pairs = _find_pairs(probe, output)
    first, second = np.array(channels(pairing, pairs)).T
    if not np.allclose(output[..., 2 * pairs :], probe.x[..., 2 * pairs :], rtol=_MOST_NOISE, atol=0):
        raise NotARotation(f"the channels from {2 * pairs} on do not rotate, and yet they change")

    # As complex numbers, a pair's output over its input is amplitude * exp(i * angle).
    before, after = (values[..., first] + 1j * values[..., second] for values in (probe.x, output))
    informative = before != 0
    informative[probe.basis] = False
    gains = np.divide(after, before, out=np.ones_like(after), where=informative)
    noise = _check_lengths(probe, np.abs(gains), informative)

    bit = np.log2((first ^ second) & -(first ^ second)).astype(int)
    sweep = gains[probe.sweep].reshape(3, len(probe.positions), probe.bits, probe.heads, pairs)
    sweep = np.take_along_axis(sweep, bit[None, None, None, None], axis=2)[:, :, 0]
    if (offset := np.abs(np.angle(sweep[:, 0])).max()) > 2 * noise:
        raise NotARotation(
            f"at position 0 a pair rotates by {offset:.3g} radians; are the ids shifted, or ignored in "
            "favour of each token's index?"
        )
    angles = np.angle(sweep[:, 1:] * sweep[:, :1].conj())
    axes = _find_axes(angles)
    own_angles = np.take_along_axis(angles, axes[None, None], axis=0)[0]
    frequencies, uncertainty = _fit_frequencies(own_angles, probe.positions[1:], noise)

    dense = slice(probe.near.start, None)
    positions = np.moveaxis(probe.ids[:, dense][axes], -1, 0)
    errors = np.abs(np.angle(gains[dense] * np.exp(-1j * positions * frequencies)))
    excess = errors - (4 * noise + positions * (uncertainty + np.abs(frequencies) * _FP32_ANGLE))
    _check_near(probe, excess - positions * np.abs(frequencies) * _MOST_NOISE)
    lost_from = int(positions[excess > 0].min()) if (excess > 0).any() else None

    amplitude = float(np.median(np.abs(sweep[:, 0])))
    head, head_axes = _join_heads(axes, frequencies, uncertainty)
    pair_axes = [0] * pairs if head_axes else axes[head].tolist()
    spec = Spec(probe.head_dim, tuple(pair_axes), tuple(frequencies[head]), pairing, amplitude, head_axes)
    return Measurement(spec, uncertainty[head], noise, float(errors.max()), lost_from)


def _position(probe: Probe, token: int) -> tuple[int, ...]:
    return tuple(probe.ids[:, token].tolist())


def _find_pairs(probe: Probe, output: Array) -> tuple[Pairing, int]:
    """The pairing and the number of pairs. A lone channel leaks into its partner, however slow the pair."""
    responses = output[probe.basis]
    changed = np.flatnonzero((responses != probe.x[probe.basis]).any(axis=(1, 2)))
    leaks = np.abs(responses).max(axis=1)
    np.fill_diagonal(leaks, 0)
    moved = np.flatnonzero(leaks.any(axis=1))
    if not moved.size:
        raise NotARotation("no channel rotates into another, at any position")
    partners = leaks[moved].argmax(axis=1)
    if changed[-1] > 1 and (partners == moved ^ 1).all():
        return "adjacent", min(int(changed[-1]) // 2 + 1, probe.head_dim // 2)
    pairs = abs(int(partners[0] - moved[0]))
    strays = (moved >= 2 * pairs) | (partners != (moved + pairs) % (2 * pairs)) | (2 * pairs > probe.head_dim)
    if strays.any():
        stray = strays.argmax()
        raise NotARotation(
            f"channel {moved[stray]} rotates into channel {partners[stray]}, which fits neither half nor "
            "adjacent pairs of the leading channels"
        )
    return "half", pairs


def _check_lengths(probe: Probe, gains: Array, informative: Array) -> float:
    """A rotation scales every pair's length alike. The scatter that remains is the outputs' rounding."""
    usual = np.median(gains[informative])
    if not usual:
        raise NotARotation("most pairs come out as zeros")
    scatter = np.abs(gains / usual - 1) * informative
    if scatter.max() > _MOST_NOISE:
        token, head, pair = np.unravel_index(scatter.argmax(), scatter.shape)
        raise NotARotation(
            f"pair {pair} comes out {gains[token, head, pair] / usual:.3g} times as long as most, at "
            f"position {_position(probe, int(token))}. Usual causes: cos and sin laid out for the other "
            "pairing, a missing minus sign, or a norm inside the function"
        )
    return max(float(scatter.max()), _LEAST_NOISE)


def _find_axes(angles: Array) -> Array:
    """Each pair's axis, `[heads, pairs]`, from the sweep's `[axes, positions, heads, pairs]`."""
    rotates = np.abs(angles).max(axis=1) > 2**-48
    if (rotates.sum(axis=0) > 1).any():
        head, pair = np.argwhere(rotates.sum(axis=0) > 1)[0]
        names = format_list(AXIS_NAMES[axis] for axis in np.flatnonzero(rotates[:, head, pair]))
        raise NotARotation(f"pair {pair} rotates with {names} at once, where a pair reads one axis")
    axes: Array = rotates.argmax(axis=0)
    return axes


def _fit_frequencies(angles: Array, positions: Array, noise: float) -> tuple[Array, Array]:
    """Each pair's frequency and its uncertainty.

    The angle at one position tells how many full circles the next has made, and that one halves the error.
    The fit ends at the first position that disagrees, so that a table which ends early does not spoil it.
    """
    errors = 2 * noise * np.minimum(np.abs(angles), 1) + _LEAST_NOISE
    frequencies, uncertainty = angles[0], errors[0]
    for position, angle, error in zip(positions[1:], angles[1:], errors[1:], strict=True):
        residual = np.angle(np.exp(1j * (angle - frequencies * position)))
        error = error + np.abs(frequencies) * position * _FP32_ANGLE
        if (np.abs(residual) > uncertainty * position + error).any():
            break
        frequencies, uncertainty = frequencies + residual / position, error / position
    return frequencies, uncertainty


def _check_near(probe: Probe, excess: Array) -> None:
    """Near position 0, not even bf16 angles excuse a miss."""
    near = excess[: probe.near.stop - probe.near.start]
    if near.max() > 0:
        token, _, pair = np.unravel_index(near.argmax(), near.shape)
        raise NotARotation(
            f"at position {_position(probe, probe.near.start + int(token))}, the angle of pair {pair} is not "
            "its position times one frequency"
        )


def _join_heads(axes: Array, frequencies: Array, uncertainty: Array) -> tuple[int, str]:
    """A head that stands for all, and `head_axes` if the heads read different axes."""
    rotating = frequencies != 0
    head = int(rotating.sum(axis=1).argmax())
    alike = (np.abs(frequencies - frequencies[head]) <= uncertainty + uncertainty[head]).all(axis=1)
    if alike.all() and (axes == axes[head]).all():
        return head, ""
    names = [
        "".join({AXIS_NAMES[axis] for axis in row[mask]}) for row, mask in zip(axes, rotating, strict=True)
    ]
    head_axes = "".join(name or UNROTATED for name in names)
    grouped = sorted(head_axes, key=head_axes.index) == list(head_axes)
    if len(head_axes) > len(names) or not grouped or (rotating.any(axis=1) & ~alike).any():
        raise NotARotation("the heads rotate differently, and not as blocks of heads with one axis each")
    return head, head_axes
