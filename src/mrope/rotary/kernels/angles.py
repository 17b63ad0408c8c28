"""From a spec to each pair's angle, and the table of cos and sin in plain PyTorch.

Angles are counted in cycles. Dropping the whole ones exactly leaves an angle small enough for float32.
"""

import json
import math
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mrope.spec import AXIS_NAMES, UNROTATED, Spec
from mrope.spec.scaling import stretched

WITHOUT_FLOAT64 = ("mps",)
# A cycle in fixed point. Its product with an id of up to 2^32 fits in int64.
_CYCLE = 2**30


class Constants(NamedTuple):
    """What a table needs on its device, besides the ids."""

    rows: Tensor  # the row of ids that each pair reads
    rates: Tensor  # each pair's cycles per step
    amplitude: float
    scaling: tuple[int, float, Tensor, Tensor] | None = None  # where rates depend on the length
    fixed_rates: Tensor | None = None  # without float64: the rates in fixed point; `rates` has the remainder

    def rates_for(self, ids: Tensor) -> Tensor:
        """Found without waiting for the device."""
        if self.scaling is None or not ids.numel():
            return self.rates
        length = ids.amax(tuple(range(ids.dim()))).double() + 1
        return self.rates * stretched(length, *self.scaling)  # type: ignore[no-any-return]


def encode(spec: Spec, amplitude: float) -> str:
    """All that a table depends on but the ids. As a string it passes through compilers as one constant."""
    axes, rates = list(spec.axes), [frequency / math.tau for frequency in spec.frequencies]
    runs = list(dict.fromkeys(spec.head_axes))
    if runs:
        axes = [AXIS_NAMES.index(name.replace(UNROTATED, spec.axes_read[0])) for name in runs for _ in rates]
        rates = [each * (name != UNROTATED) for name in runs for each in rates]
    stretch, n = spec.stretch, len(runs) or 1
    scaling = stretch and [stretch.original_length, stretch.factor, stretch.jumps * n, stretch.powers * n]
    return json.dumps([axes, rates, amplitude, scaling])


class Decoded(NamedTuple):
    rows: list[int]
    rates: list[float]
    amplitude: float
    scaling: list[Any] | None


def decode(angles: str, id_rows: int = 3) -> Decoded:
    """For ids of `id_rows` rows: all three axes, or only those that are read."""
    if torch.compiler.is_dynamo_compiling():
        from mrope.rotary.kernels import traced_json

        axes, rates, amplitude, scaling = traced_json.loads(angles)
    else:
        axes, rates, amplitude, scaling = json.loads(angles)
    present = [0, 1, 2] if id_rows == 3 else sorted(set(axes))
    return Decoded([present.index(axis) for axis in axes], rates, amplitude, scaling)


def _depends_on_length(angles: str) -> bool:
    """`decode(angles).scaling is not None`, without the time that parsing takes."""
    return not angles.endswith("null]")


def count_rows(ids: Tensor) -> int:
    """Spelled as constants, because the size may be symbolic."""
    return 3 if ids.shape[0] == 3 else 2 if ids.shape[0] == 2 else 1


def make_constants(angles: str, id_rows: int, device: torch.device, fixed_point: bool) -> Constants:
    def upload(values: list[Any], dtype: torch.dtype = torch.float64) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=device)

    rows, rates, amplitude, scaling = decode(angles, id_rows)
    pair_rows = upload(rows, torch.int64)
    if fixed_point:
        fixed = [round(rate * _CYCLE) for rate in rates]
        rests = [rate - part / _CYCLE for rate, part in zip(rates, fixed, strict=True)]
        fixed_rates = upload([part % _CYCLE for part in fixed], torch.int64)
        return Constants(pair_rows, upload(rests, torch.float32), amplitude, None, fixed_rates)
    if scaling is None:
        return Constants(pair_rows, upload(rates), amplitude)
    length, factor, jumps, powers = scaling
    return Constants(pair_rows, upload(rates), amplitude, (length, factor, upload(jumps), upload(powers)))


# Never evicted, because a CUDA graph may hold the addresses.
kept_constants = cache(make_constants)


def tabulate(ids: Tensor, angles: str, dtype: torch.dtype = torch.float32, *, keep: bool = False) -> Tensor:
    """The reference table. `keep` leaves the constants on the device, and is only for real tensors."""
    get_constants = kept_constants if keep else make_constants
    if ids.device.type not in WITHOUT_FLOAT64:
        return cos_and_sin(ids, get_constants(angles, count_rows(ids), ids.device, False), dtype)
    if ids.is_floating_point() or _depends_on_length(angles):
        on_host = ids.cpu()
        constants = get_constants(angles, count_rows(ids), on_host.device, False)
        return cos_and_sin(on_host, constants, dtype).to(ids.device)
    return cos_and_sin(ids, get_constants(angles, count_rows(ids), ids.device, True), dtype)


def cos_and_sin(ids: Tensor, constants: Constants, dtype: torch.dtype = torch.float32) -> Tensor:
    angle = (_fraction_of_cycle(ids, constants) * math.tau).to(dtype)
    table = torch.stack((angle.cos(), angle.sin()), dim=-2)
    return table if constants.amplitude == 1 else table.mul_(constants.amplitude)


def _fraction_of_cycle(ids: Tensor, constants: Constants) -> Tensor:
    """For each token and pair, from about -1/2 to 1/2."""
    by_token = ids.movedim(0, -1)
    if constants.fixed_rates is None:
        cycles = by_token.double().index_select(-1, constants.rows).mul_(constants.rates_for(ids))
        return cycles.sub_(cycles.round())
    positions = by_token.long().index_select(-1, constants.rows)
    fixed = (positions * constants.fixed_rates).add_(_CYCLE // 2).bitwise_and_(_CYCLE - 1).sub_(_CYCLE // 2)
    return positions.float().mul_(constants.rates).add_(fixed.float(), alpha=1 / _CYCLE)
