"""A step's mean gradient φ, equations (1) and (2) of docs/method.md."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import torch
from numpy.polynomial.legendre import leggauss
from torch import Tensor

from pathkernel.core.memory import SHARED_CACHE, accumulated, accumulator_dtype, bytes_in, within_cache
from pathkernel.core.queries import Queries
from pathkernel.gradients import Dense, ExampleGradients, Gradient, widened
from pathkernel.replay.replica import Replica
from pathkernel.sweep.subspaces import LeftSubspaceError, Subspaces
from pathkernel.sweep.tape import Point, Tape

_NOISE_INTERVAL = 32  # steps between estimates of the outputs' rounding error, which changes slowly


@dataclass(frozen=True)
class Quadrature:
    """A query's step is split once its defect passes ``tolerance`` times the root of the output's summed squared
    changes over the run, as estimated from the later steps. Errors add in squares too, so a long run splits only the
    steps that stand out."""

    tolerance: float = 0.004
    points: tuple[int, ...] = (3, 16)  # Gauss rules, tried in turn while the defect stays large


DEFAULT = Quadrature()


@dataclass(frozen=True)
class MeanGradient:
    """φ for each query: ``gradients + closing * change``, so that ``φ · change`` is what the output did."""

    gradients: Mapping[str, Gradient]
    change: Mapping[str, Tensor]  # in a subspace, a row for each query, which are written all at once
    closing: Tensor
    refined: Mapping[int, Mapping[str, Tensor]]  # what splitting adds, by query

    def write(self, name: str, rows: slice, out: Tensor, base: Tensor | None = None) -> Tensor:
        """``out = φ[rows] + base``, for one parameter."""
        closing = self.closing[rows].view(-1, *(1,) * (out.ndim - 1)).to(out.dtype)
        change = self.change[name]
        if base is None:
            torch.mul(closing, change, out=out)
        else:
            torch.addcmul(base, closing, change, out=out)
        if name in self.gradients:
            self.gradients[name].add_to(out, rows)
        for row, corrections in self.refined.items():
            if rows.start <= row < rows.stop and name in corrections:
                out[row - rows.start].add_(corrections[name])
        return out


@dataclass(frozen=True)
class _Midpoint:
    """A step as its midpoint shows it."""

    tape: Tape
    gradients: dict[str, Gradient]
    change: dict[str, Tensor]
    numbers: Tensor  # (5, Q): the output at both ends, φ · Δ, the gradient's share of rounding, and |Δ|²
    outside: list[Tensor]  # for each subspace, whether a gradient has left it
    refined: dict[int, dict[str, Tensor]] = field(default_factory=dict)


class MeanGradients:
    """Gives each step's mean gradient, last step first, and keeps the account of what it could not attribute."""

    def __init__(
        self,
        replica: Replica,
        queries: Queries,
        steps: range,
        routes: ExampleGradients,
        quadrature: Quadrature,
        subspaces: Subspaces,
    ) -> None:
        self._replica, self._queries, self._steps, self._routes = replica, queries, steps, routes
        self._quadrature, self._subspaces = quadrature, subspaces
        self._known: tuple[Point, Tensor] | None = None  # the outputs at the start of the later step
        self._sensitivity: Tensor | None = None  # of the outputs to a relative change in all weights
        self._eps = max(torch.finfo(value.dtype).eps for value in replica.trained.values())
        zeros = torch.zeros(4, queries.count, dtype=accumulator_dtype(replica.device), device=replica.device)
        # `jumps` is how far the outputs moved off the lines, with the buffers and by edits.
        self.jumps, self._closed, self._travelled, self._variation = zeros

    def backwards(self, tapes: Sequence[Tape], room: int) -> Iterator[tuple[Tape, MeanGradient]]:
        """Deciding what to split waits for the device, so it is done for as many steps as fit in ``room`` bytes."""
        room = within_cache(room, SHARED_CACHE // 2, self._replica.device)
        waiting = list(zip(tapes, self._buffers_moved(tapes), strict=True))
        while waiting:
            self._replica.evaluate()
            window = [self._midpoint(*waiting.pop())]
            for _ in range(min(len(waiting), room // self._most_bytes(window[0]))):
                window.append(self._midpoint(*waiting.pop()))
            for each, closing in zip(window, self._closings(window), strict=True):
                yield each.tape, MeanGradient(each.gradients, each.change, closing, each.refined)

    def closed_share(self) -> Tensor:
        """Of each output's movement so far. A saturated likelihood moves only by rounding, and that does not count."""
        return self._closed / (self._travelled + 100 * self._eps)

    def _midpoint(self, tape: Tape, buffers_moved: bool) -> _Midpoint:
        start, end = tape.start.parameters, tape.unedited.parameters
        if self._known is not None and self._known[0] is tape.end:
            last = self._known[1]
        else:
            last = self._output_at(tape.end)
        if tape.unedited is not tape.end:  # edits come last
            edited, last = last, self._output_at(tape.unedited)
            self.jumps += accumulated(edited) - last
        first = self._output_at(tape.start)
        self._known = tape.start, first
        if buffers_moved:  # they move first, and stay fixed along the line
            unmoved, first = first, self._output_at(Point(start, tape.end.buffers))
            self.jumps += accumulated(first) - unmoved
        gradients = self._gradients_at(self._queries, tape, 0.5)
        if self._sensitivity is None or tape.step % _NOISE_INTERVAL == 0:
            squares = [each.squared_norms(widened(start[name]).square()) for name, each in gradients.items()]
            self._sensitivity = sum(squares, torch.zeros_like(first)).sqrt()
        gradients, outside = self._subspaces.coordinates(gradients)
        change = self._subspaces.project({name: widened(end[name]) - widened(start[name]) for name in start})
        along = self._subspaces.dot(gradients, change)
        length = self._subspaces.squared_norms(change)
        return _Midpoint(tape, gradients, change, torch.stack([first, last, along, self._sensitivity, length]), outside)

    def _closings(self, window: Sequence[_Midpoint]) -> Tensor:
        """Splits the steps that need it. Returns ``r / |Δ|²`` of equation (2), ``(steps, Q)``."""
        outside = [flag for each in window for flag in each.outside]
        if outside and torch.stack(outside).any():
            raise LeftSubspaceError
        first, last, along, sensitivity, length = accumulated(torch.stack([each.numbers for each in window], 1))
        moved = last - first
        rounding = 4 * self._eps * (sensitivity + first.abs() + last.abs())
        allowed = self._quadrature.tolerance * self._expected_movement(window[0].tape.step, moved) + 10 * rounding
        defects = self._refined(window, moved - along, allowed)
        # Closing a defect that is only rounding would divide noise by a step that may be as small.
        defects = torch.where(defects.abs() > rounding, defects, 0)
        self._travelled += moved.abs().sum(0)
        self._closed += defects.abs().sum(0)
        return torch.where(length > 0, defects / length, 0)

    def _expected_movement(self, latest: int, moved: Tensor) -> Tensor:
        """The root of the outputs' summed squared changes over all steps, estimated from the steps so far."""
        variation = self._variation + moved.square().cumsum(0)
        self._variation = variation[-1]
        seen = self._steps.stop - latest + torch.arange(len(moved), device=moved.device)
        return (variation * len(self._steps) / seen[:, None]).sqrt()

    def _refined(self, window: Sequence[_Midpoint], midpoint_defects: Tensor, allowed: Tensor) -> Tensor:
        """The defects that are left, once those above ``allowed`` have been integrated again with more points."""
        defects = midpoint_defects.clone()
        for points in self._quadrature.points:
            rough = (defects.abs() > allowed).nonzero()
            if not len(rough):
                break
            for place, pairs in groupby(rough.tolist(), lambda pair: pair[0]):
                rows = [row for _, row in pairs]
                index, rough = rough[: len(rows), 1], rough[len(rows) :]
                added = self._split(window[place], rows, index, points)
                defects[place, index] = midpoint_defects[place, index] - added
        return defects

    def _split(self, step: _Midpoint, rows: list[int], index: Tensor, points: int) -> Tensor:
        """Notes the mean gradient by that many Gauss points, less the midpoint's. Returns what that adds to φ · Δ.

        ``index`` has the queries' ``rows`` on the device.
        """
        queries, subspaces = self._queries[rows], self._subspaces.take(index)
        change = {name: each[index] if name in subspaces else each for name, each in step.change.items()}
        sums = {name: each.new_zeros(len(rows), *subspaces.shapes[name]) for name, each in change.items()}
        midpoint_weight = -1.0
        self._replica.flat.set_buffers(step.tape.end.buffers)
        for node, weight in zip(*leggauss(points), strict=True):
            if node == 0:
                midpoint_weight += weight / 2
                continue
            gradients, _ = subspaces.coordinates(self._gradients_at(queries, step.tape, (node + 1) / 2))
            for name, each in gradients.items():
                each.add_to(sums[name], alpha=weight / 2)
        for place, row in enumerate(rows):
            for name, each in step.gradients.items():
                each.add_to(sums[name][place : place + 1], slice(row, row + 1), midpoint_weight)
            step.refined[row] = {name: values[place] for name, values in sums.items()}
        return subspaces.dot({name: Dense(values) for name, values in sums.items()}, change)

    def _output_at(self, point: Point) -> Tensor:
        point.put_into(self._replica)
        return self._queries().detach().clone()  # it may be a view of a weight

    def _gradients_at(self, queries: Queries, tape: Tape, fraction: float) -> dict[str, Gradient]:
        with torch.no_grad():
            for name, start in tape.start.parameters.items():
                torch.lerp(start, tape.unedited.parameters[name], fraction, out=self._replica.flat.parameters[name])
        return self._routes(queries())

    def _most_bytes(self, step: _Midpoint) -> int:
        """If all queries were split."""
        factors = (tensor for each in step.gradients.values() for tensor in each.tensors())
        return bytes_in([*factors, *step.change.values()]) + self._queries.count * self._subspaces.query_bytes

    def _buffers_moved(self, tapes: Sequence[Tape]) -> list[bool]:
        def moved(before: Mapping[str, Tensor], after: Mapping[str, Tensor]) -> Tensor:
            one, other = self._bytes_of(before), self._bytes_of(after)
            return one.ne(other).any() if one.shape == other.shape else one.new_ones((), dtype=torch.bool)

        if not self._replica.flat.has_buffers:
            return [False] * len(tapes)
        return torch.stack([moved(tape.start.buffers, tape.end.buffers) for tape in tapes]).tolist()

    def _bytes_of(self, buffers: Mapping[str, Tensor]) -> Tensor:
        parts = (each.to_dense().contiguous().view(-1).view(torch.uint8) for each in buffers.values() if each.numel())
        return torch.cat([torch.empty(0, dtype=torch.uint8, device=self._replica.device), *parts])
