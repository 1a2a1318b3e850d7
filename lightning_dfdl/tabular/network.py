"""The monotone network, from a table's columns to scores.

Every input is a rising ramp of one column. A weight from a directed ramp has the direction's sign, every later weight
is at least 0, and both activations rise. ``forward`` applies those signs itself, so they hold for any stored weights.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_dfdl.frames import Field, Frame, Use
from lightning_dfdl.frames.column import Bools, Ints
from lightning_dfdl.predicting.columns import as_model_cells
from lightning_dfdl.rules.space import OutputSpace
from lightning_dfdl.serving.graph import TorchOps
from lightning_dfdl.tabular.columns import Reading

_ROWS_IN_CACHE = 256
_LARGE = 0.1
_MOST_LOGIT = 12.0  # the guard reads far smaller probabilities as equal, and then not in their order


class Encoder:
    """From a table to the network's inputs. Its numbers are no tensors, so casting the model cannot round them."""

    reads_frames = True

    def __init__(self, readings: Sequence[Reading], missing: Iterable[object]) -> None:
        read = [reading for reading in readings if reading.ramps]
        self.columns = {own.name: own.categories if own.kind == "category" else None for own in read}
        self.owners = np.repeat(np.arange(len(read)), [len(reading.ramps) for reading in read])
        low, high, least, most, fill, centre, scale = np.array([ramp for own in read for ramp in own.ramps]).T
        slope = scale / np.where(low < high, high - low, np.inf)
        self._lines = np.array([low, high, least, most, slope, -centre * scale, (fill - centre) * scale])
        self._markers = Use.of((), missing, typed=False).markers
        self._numeric = np.array([reading.kind == "number" for reading in read])

    def of_cells(self, cells: Tensor) -> Tensor:
        """Return the inputs of (rows, columns) numbers and places among categories, in double precision."""
        ops = TorchOps(cells.device)
        for marker in sorted(own for own in self._markers if isinstance(own, int | float)):
            cells = torch.where((cells == ops.constant(float(marker))) & ops.constant(self._numeric), torch.nan, cells)
        low, high, least, most, slope, start, fill = ops.constant(self._lines)
        cells = cells.gather(1, ops.constant(self.owners).expand(cells.shape[0], -1))
        inputs = torch.addcmul(start, cells.clamp(low, high) - low, slope)
        return torch.where(cells.clamp(least, most) == cells, inputs, fill)

    def __call__(self, frame: Frame) -> Tensor:
        """Return the inputs of some rows, for training."""
        cells = np.column_stack(list(as_model_cells(frame, self.columns, self._markers).values()))
        return torch.cat([self.of_cells(part).float() for part in torch.from_numpy(cells).split(_ROWS_IN_CACHE)])


def _drawn(*shape: int, fan_in: float) -> nn.Parameter:
    return nn.Parameter((2 * torch.rand(shape) - 1) / fan_in**0.5)


class MonotoneNetwork(nn.Module):
    """Each output is the mean of several members: a linear term, plus two hidden layers.

    Args:
        may_rise: (inputs, outputs) where an output may rise with an input.
        may_fall: The same, where it may fall.
        columns: The number of each input's column.
        start: Each output's value before training.
        unit: The size of a usual change in the outputs.
    """

    free: Tensor
    signs: Tensor
    sides: Tensor
    columns: Tensor

    def __init__(
        self,
        may_rise: Bools,
        may_fall: Bools,
        columns: Ints,
        start: Sequence[float],
        unit: float,
        *,
        width: int,
        members: int,
        dropout: float,
    ) -> None:
        super().__init__()
        (inputs, outputs), self.dropout, self.members = may_rise.shape, dropout, members
        self.start, self.unit, towers = np.array(start), unit, members * outputs
        self.linear, self.first = (
            _drawn(inputs, towers, fan_in=100 * inputs),
            _drawn(inputs, towers, width, fan_in=inputs),
        )
        self.second, self.last = (
            _drawn(towers, width, width, fan_in=4 * width),
            _drawn(towers, width, 1, fan_in=4 * width),
        )
        self.biases = nn.ParameterList(torch.zeros(towers, size, 1) for size in (width, width, 1))
        self.output = nn.Identity()  # where training with rules reads the outputs
        free, signs = (np.tile(own, members) for own in (may_rise & may_fall, 1.0 * may_rise - may_fall))
        for name, values in {"free": free, "signs": signs, "sides": np.resize([1, -1], width)}.items():
            self.register_buffer(name, torch.tensor(values, dtype=self.linear.dtype), persistent=False)
        self.register_buffer("columns", torch.tensor(columns), persistent=False)

    def _kept(self, like: Tensor) -> Tensor:
        """Return a layer's dropout mask. One for the whole batch costs nothing, as it is applied to the weights."""
        return F.dropout(like.new_ones(*like.shape[:2], 1), self.dropout, self.training)

    def _members(self, inputs: Tensor) -> Tensor:
        free, signs, sides, linear, first, second, last, *biases = (
            own.to(inputs.dtype)
            for own in (
                self.free,
                self.signs,
                self.sides,
                self.linear,
                self.first,
                self.second,
                self.last,
                *self.biases,
            )
        )
        linear, first = free * linear + signs * linear.abs(), free[..., None] * first + signs[..., None] * first.abs()
        # Half of the units are relu(h), and half -relu(-h), with both signs moved into the weights around them.
        # All rise, and only the first are convex.
        second, last = (own.abs() * sides[:, None] * self._kept(own) for own in (second, last))
        # One product gives both the linear term and the first layer, as (units, rows).
        both = torch.cat([linear, (first * sides).flatten(1)], dim=1).T @ inputs.T
        straight, hidden = both.split([len(second), len(both) - len(second)])
        hidden = (hidden.unflatten(0, first.shape[1:]) + biases[0]).relu()
        hidden = torch.baddbmm(biases[1], (second * sides).mT, hidden).relu()
        sums = torch.baddbmm(biases[2], last.mT, hidden)[:, 0] + straight
        unit, start = (torch.tensor(own, dtype=sums.dtype, device=sums.device) for own in (self.unit, self.start))
        outputs: Tensor = sums.unflatten(0, (self.members, -1)).transpose(1, 2) * unit + start
        return outputs

    def by_member(self, inputs: Tensor) -> Tensor:
        """Return (members, rows, outputs) logits or values. A loss on them also pulls on ``output``, their mean."""
        outputs = self._members(inputs)
        shift: Tensor = self.output(outputs.mean(dim=0)) - outputs.mean(dim=0)
        return outputs + shift

    def size(self) -> Tensor:
        """Return what the penalty weighs. Its factors were chosen on the validation rows of a dozen tables.

        A column's linear weights count by their squares while they are small, and far less once they are large. So
        noise is held down, and a column that decides the answer is not.
        """
        squares = self.linear.square().unflatten(1, (self.members, -1)).sum(dim=2)
        by_column = squares.new_zeros(len(self.columns), self.members).index_add(0, self.columns, squares)
        hidden = torch.stack([own.square().sum() for own in (self.first, self.second, self.last)]).sum()
        size: Tensor = 20 / self.members * (5 * _LARGE * (by_column / _LARGE).log1p().sum() + hidden)
        return size

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.output(self._members(inputs).mean(dim=0))
        return outputs


class Scorer(nn.Module):
    """The network as it is served: from a table's columns to probabilities or values, in double precision.

    Args:
        bands: Intervals that the one probability, or the value, is to stay out of. See ``bands_around``.
    """

    def __init__(
        self, encoder: Encoder, network: MonotoneNetwork, space: OutputSpace, bands: Sequence[tuple[float, float]]
    ) -> None:
        super().__init__()
        self.encoder, self.network, self.space, self.bands = encoder, network, space, bands
        self.table_columns = encoder.columns

    def forward(self, columns: Mapping[Field, Tensor]) -> Tensor:
        scores: Tensor = self.network(self.encoder.of_cells(torch.stack(list(columns.values()), dim=1)))
        if not self.space.regression:
            scores = scores.clamp(-_MOST_LOGIT, _MOST_LOGIT)
            scores = scores.sigmoid() if self.space.binary else scores.softmax(dim=1)
        for low, high in TorchOps(scores.device).constant(self.bands) if self.bands else ():
            nearer = torch.where(scores - low < high - scores, low, high)
            scores = torch.where((low < scores) & (scores < high), nearer, scores)
        return torch.cat([1 - scores, scores], dim=1) if self.space.binary and len(self.space.labels) == 2 else scores
