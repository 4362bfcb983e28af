"""A step's mean gradient: the queries' gradients averaged over the straight line that the step took."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import torch
from numpy.polynomial.legendre import leggauss
from torch import Tensor

from pathkernel.core.memory import bytes_in
from pathkernel.gradients import Dense, ExampleGradients, Gradient, widened
from pathkernel.replay.queries import Queries
from pathkernel.sweep.subspaces import StrayedError, Subspaces
from pathkernel.sweep.tape import Point, Tape

_NOISE_INTERVAL = 32  # steps between estimates of the outputs' rounding error, which changes slowly
_CACHED_BYTES = 2**24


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
    change: Mapping[str, Tensor]  # for a confined parameter, a row for each query, which are written all at once
    closing: Tensor
    refined: Mapping[int, Mapping[str, Tensor]]  # what splitting adds, by query

    def write(self, name: str, rows: slice, out: Tensor, base: Tensor | None = None) -> Tensor:
        """``out = φ[rows] + base``, for one parameter."""
        closing, change = self.closing[rows].view(-1, *(1,) * (out.ndim - 1)).to(out.dtype), self.change[name]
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
    strayed: list[Tensor]
    refined: dict[int, dict[str, Tensor]] = field(default_factory=dict)


class MeanGradients:
    """Gives each step's mean gradient, last step first, and keeps the account of what it could not attribute."""

    def __init__(
        self, queries: Queries, routes: ExampleGradients, quadrature: Quadrature, subspaces: Subspaces
    ) -> None:
        self._quadrature, self._subspaces = quadrature, subspaces
        self._queries, self._routes, self._replica = queries, routes, queries.replica
        self._known: tuple[Point, Tensor] | None = None
        self._noise: Tensor | None = None
        self._eps = max(torch.finfo(value.dtype).eps for value in self._replica.trained.values())
        self.moved_by_buffers, self.closed, self.travelled, self._variation = (
            torch.zeros(queries.count, dtype=torch.float64, device=self._replica.device) for _ in range(4)
        )

    def backwards(self, tapes: Sequence[Tape], room: int) -> Iterator[tuple[Tape, MeanGradient]]:
        """Deciding what to split waits for the device, so it is done for as many steps as fit in ``room`` bytes."""
        room = min(room, _CACHED_BYTES) if self._replica.device.type == "cpu" else room
        waiting = list(zip(tapes, self._buffers_moved(tapes), strict=True))
        while waiting:
            self._replica.evaluate()
            window = [self._midpoint(*waiting.pop())]
            for _ in range(min(len(waiting), room // self._most_bytes(window[0]))):
                window.append(self._midpoint(*waiting.pop()))
            for each, closing in zip(window, self._closings(window), strict=True):
                yield each.tape, MeanGradient(each.gradients, each.change, closing, each.refined)

    def _midpoint(self, tape: Tape, buffers_moved: bool) -> _Midpoint:
        start, end = tape.before.parameters, tape.after.parameters
        last = self._known[1] if self._known and self._known[0] is tape.after else self._output_at(tape.after)
        self._known = tape.before, (first := self._output_at(tape.before))
        if buffers_moved:
            first = self._output_at(Point(start, tape.after.buffers))
            self.moved_by_buffers += first.double() - self._known[1]
        gradients = self._gradients_at(self._queries, tape, 0.5)
        if self._noise is None or tape.step % _NOISE_INTERVAL == 0:
            squares = (each.squared_norms(widened(start[name]).square()) for name, each in gradients.items())
            self._noise = sum(squares, torch.zeros_like(first)).sqrt()
        gradients, strayed = self._subspaces.coordinates(gradients)
        change = self._subspaces.project({name: widened(end[name]) - widened(start[name]) for name in start})
        along, length = self._subspaces.dot(gradients, change), self._subspaces.squared_norms(change)
        return _Midpoint(tape, gradients, change, torch.stack([first, last, along, self._noise, length]), strayed)

    def _closings(self, window: Sequence[_Midpoint]) -> Tensor:
        """Splits the steps that need it. Returns the multiple of Δ that closes each defect, ``(steps, Q)``."""
        first, last, along, noise, length = torch.stack([each.numbers for each in window], 1).double()
        if (strayed := [flag for each in window for flag in each.strayed]) and torch.stack(strayed).any():
            raise StrayedError
        # Closing a defect that is only rounding would divide noise by a step that may be as small.
        noise = 4 * self._eps * (noise + first.abs() + last.abs())
        moved, steps = last - first, self._replica.recording.steps
        variation = self._variation + moved.square().cumsum(0)
        later = steps - window[0].tape.step + torch.arange(len(window), device=moved.device)
        allowed = self._quadrature.tolerance * (variation * steps / later[:, None]).sqrt() + 10 * noise
        midpoint_defects = moved - along
        defects = midpoint_defects.clone()
        for points in self._quadrature.points:
            if not len(rough := (defects.abs() > allowed).nonzero()):
                break
            for place, pairs in groupby(rough.tolist(), lambda pair: pair[0]):
                rows = [row for _, row in pairs]
                index, rough = rough[: len(rows), 1], rough[len(rows) :]
                added = self._split(window[place], rows, index, points)
                defects[place, index] = midpoint_defects[place, index] - added
        defects = torch.where(defects.abs() > noise, defects, 0)
        self._variation = variation[-1]
        self.travelled += moved.abs().sum(0)
        self.closed += defects.abs().sum(0)
        return torch.where(length > 0, defects / length, 0)

    def _split(self, step: _Midpoint, rows: list[int], index: Tensor, points: int) -> Tensor:
        """Notes the mean gradient by that many Gauss points, less the midpoint's. Returns what that adds to φ · Δ.

        ``index`` has the queries' ``rows`` on the device.
        """
        queries, subspaces = self._queries[rows], self._subspaces.take(index)
        change = {name: each[index] if name in subspaces else each for name, each in step.change.items()}
        sums = {name: each.new_zeros(len(rows), *subspaces.shapes[name]) for name, each in change.items()}
        own = -1.0
        self._replica.flat.set_buffers(step.tape.after.buffers)
        for node, weight in zip(*leggauss(points), strict=True):
            if node == 0:
                own += weight / 2
                continue
            gradients, _ = subspaces.coordinates(self._gradients_at(queries, step.tape, (node + 1) / 2))
            for name, each in gradients.items():
                each.add_to(sums[name], alpha=weight / 2)
        for place, row in enumerate(rows):
            for name, each in step.gradients.items():
                each.add_to(sums[name][place : place + 1], slice(row, row + 1), own)
            step.refined[row] = {name: values[place] for name, values in sums.items()}
        return subspaces.dot({name: Dense(values) for name, values in sums.items()}, change)

    def _output_at(self, point: Point) -> Tensor:
        self._replica.flat.set_parameters(point.parameters)
        self._replica.flat.set_buffers(point.buffers)
        return self._queries().detach().clone()  # it may be a view of a weight

    def _gradients_at(self, queries: Queries, tape: Tape, fraction: float) -> dict[str, Gradient]:
        with torch.no_grad():
            for name, start in tape.before.parameters.items():
                torch.lerp(start, tape.after.parameters[name], fraction, out=self._replica.flat.parameters[name])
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
        return torch.stack([moved(tape.before.buffers, tape.after.buffers) for tape in tapes]).tolist()

    def _bytes_of(self, buffers: Mapping[str, Tensor]) -> Tensor:
        parts = (each.to_dense().contiguous().view(-1).view(torch.uint8) for each in buffers.values() if each.numel())
        return torch.cat([torch.empty(0, dtype=torch.uint8, device=self._replica.device), *parts])
