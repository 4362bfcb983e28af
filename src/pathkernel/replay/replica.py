"""Runs recorded steps again, on a private copy of the model, with the real optimizers."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pathkernel.core import randomness
from pathkernel.core.batches import to_device
from pathkernel.core.errors import PathKernelError, ReplayError
from pathkernel.core.ids import Id
from pathkernel.core.losses import Loss, Regularizer, losses_of, per_example, unsqueezed
from pathkernel.core.models import FlatModel, Mode, State, clone, copy_model, stacked_norms
from pathkernel.optimizers import Filter, Rule, Settings, optimizer_class, rule_for
from pathkernel.replay.deferred import DeferredReads
from pathkernel.replay.drift import Drift, distance
from pathkernel.store.codec import DTYPES
from pathkernel.store.events import Backward, Buffers, Clear, Clip, Event, Forward, Scale, Update
from pathkernel.store.recording import Recording


@dataclass(frozen=True)
class Pass:
    """A forward pass as it takes part in one backward pass."""

    forward: Forward
    losses: Tensor
    weights: Tensor

    def reweighted(self, factor: Callable[[Id], float]) -> "Pass":
        if self.forward.ids is None:
            return self
        factors = torch.tensor(list(map(factor, self.forward.ids)), dtype=self.weights.dtype)
        factors = to_device(factors, self.weights.device)
        return replace(self, weights=self.weights * factors.view(-1, *(1,) * (self.weights.ndim - 1)))


@dataclass(frozen=True)
class Move:
    """One parameter as its optimizer is about to update it. The tensors are the live ones."""

    optimizer: int
    name: str
    rule: Rule
    settings: Settings
    state: dict[str, Any]
    parameter: Tensor
    gradient: Tensor

    def filter(self) -> Filter:
        return self.rule(self.settings, self.state, self.parameter, self.gradient)


class Observer:
    """Looks at a replay, or changes the examples' weights in it."""

    def before(self, event: Event) -> None:
        """Called before each event."""

    def buffers(self, event: Buffers) -> dict[str, Tensor]:
        """The values to give the buffers."""
        return event.values

    def gradients(self, passes: Sequence[Pass], parameters: Sequence[Tensor]) -> Sequence[Tensor | None]:
        """Does a backward pass. The graphs are kept, since a step may use them again."""
        live = [each for each in passes if each.losses.requires_grad]
        if not live or not parameters:
            return [None] * len(parameters)
        losses, weights = [each.losses for each in live], [each.weights for each in live]
        return torch.autograd.grad(losses, parameters, weights, retain_graph=True, allow_unused=True)


class Replica:
    """Owns ``model``, and moves it along the recorded path."""

    def __init__(self, recording: Recording, model: nn.Module, loss: Loss, regularizer: Regularizer | None) -> None:
        self.recording, self.model, self.loss, self.regularizer = recording, model, loss, regularizer
        self.flat = FlatModel(model)
        self.device = self.flat.device
        self.position = 0
        self._optimizers = [self._build(description) for description in recording.manifest["optimizers"]]
        eps = max(torch.finfo(tensor.dtype).eps for tensor in self.flat.tensors if tensor.is_floating_point())
        self.drift = Drift(recording.manifest["environment"], self.device, eps)
        self.reads = DeferredReads()  # the checks of a replay wait here
        self._counts: dict[tuple[int, int], float] = {}  # fused optimizers keep their own on the device

    @property
    def trained(self) -> dict[str, Tensor]:
        return {name: self.flat.parameters[name] for name in self.recording.trained}

    @contextmanager
    def working(self) -> Iterator[None]:
        """Shields a replay from the caller's autograd and autocast modes, and the caller's generators from it."""
        with (
            randomness.undisturbed(self.device),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.compiler.set_stance("force_eager"),  # a compiled graph hides its layers
            torch.autocast(self.device.type, enabled=False),
        ):
            yield

    def state(self) -> State:
        """The live tensors."""
        return self.flat.state(self.recording.trained, self._optimizers)

    def snapshot(self) -> State:
        live = self.state()
        return State(
            self.flat.copy_parameters(live.parameters),
            self.flat.copy_buffers(),
            {name: clone(gradient) for name, gradient in live.gradients.items()},
            [{name: _cloned(state) for name, state in states.items()} for states in live.optimizers],
        )

    def restore(self, state: State, position: int) -> None:
        self.flat.set_parameters(state.parameters)
        self.flat.set_buffers(state.buffers)
        for name, parameter in self.flat.parameters.items():
            parameter.grad = state.gradients[name].to(self.device, copy=True) if name in state.gradients else None
        for optimizer, states in zip(self._optimizers, state.optimizers, strict=True):
            optimizer.state.clear()
            for name, held in states.items():
                optimizer.state[self.flat.parameters[name]] = self._placed(_cloned(held), optimizer)
        self.position, self._counts = position, {}

    def seek(self, step: int) -> None:
        """Goes to the model after ``step`` steps, from the nearest checkpoint."""
        start = self.recording.latest_checkpoint(step)
        state = self.recording.checkpoint(start)
        if waiting := [name for name in self.recording.trained if name not in state.parameters]:
            initial = self.recording.checkpoint(0).parameters
            self.flat.set_parameters({name: initial[name] for name in waiting})
        self.restore(state, start)
        self.drift.restart()
        self.advance(step)

    def advance(self, step: int) -> None:
        with self.reads:
            while self.position < step:
                self.play()

    def play(self, observer: Observer | None = None, *, check: bool = True) -> None:
        """Takes the next step. ``check=False`` is for an observer that leaves the recorded path."""
        with self.reads:
            self._play(observer or Observer(), check)
        if check and self.position in self.recording.checkpoints:
            self.reads.fetch()
            previous = self.recording.latest_checkpoint(self.position - 1)
            self.check_state(self.recording.checkpoint(self.position), lambda: self.recording.checkpoint(previous))

    def _play(self, observer: Observer, check: bool) -> None:
        step = self.recording.step(self.position)
        last_uses = {number: event for event in step if isinstance(event, Backward) for number in event.forwards}
        results: dict[int, tuple[Forward, Tensor]] = {}
        numbers = itertools.count()
        for event in step:
            observer.before(event)
            match event:
                case Forward():
                    results[next(numbers)] = event, self._losses(event, check)
                case Backward():
                    pairs = zip(event.forwards, event.weights, strict=True)
                    self._backward(
                        [Pass(*results[n], to_device(weights, self.device)) for n, weights in pairs], observer
                    )
                    results = {n: result for n, result in results.items() if last_uses[n] is not event}
                case Update():
                    self._update(event, check)
                case Buffers():
                    self.flat.set_buffers(observer.buffers(event))
                case _:
                    self._edit(event)
        self.position += 1

    def forward(self, event: Forward) -> Any:
        """What the loss, or the regulariser, returns under the event's modes and random numbers."""
        self.flat.set_mode(event.mode)
        self._set_attributes(0, event.attributes)
        batch = event.batch()
        randomness.restore(event.random, self.device)
        torch.clear_autocast_cache()  # torch does that only when the outermost autocast block ends
        with torch.autocast(self.device.type, DTYPES.get(event.mode.autocast or ""), bool(event.mode.autocast)):
            if event.ids is not None:
                result = self.loss(self.model, batch)
                losses = unsqueezed(losses_of(result), len(event.ids))
                return (losses, *result[1:]) if isinstance(result, tuple | list) else losses
            if self.regularizer is None:
                raise PathKernelError("This run was trained with a regulariser. Pass it to pk.load as `regularizer=`.")
            return self.regularizer(self.model)

    def evaluate(self) -> None:
        """Puts the model in eval mode, with gradients for the trained parameters alone."""
        frozen = set(range(len(self.flat.names))) - set(self.recording.manifest["trained"])
        self.flat.set_mode(Mode(tuple(range(len(self.flat.modules))), tuple(frozen), None))
        self._set_attributes(1, {})

    def plain_recurrence(self) -> AbstractContextManager:
        """cuDNN's recurrent layers have no gradient in eval mode, and no second derivative."""
        recurrent = self.device.type == "cuda" and any(isinstance(each, nn.RNNBase) for each in self.flat.modules)
        return torch.backends.cudnn.flags(enabled=False) if recurrent else nullcontext()

    def export(self) -> nn.Module:
        """A copy of the model as it stands, in eval mode, with the parameters frozen that were never trained."""
        self.evaluate()
        return copy_model(self.model)

    def moves(self, event: Update) -> Iterator[Move]:
        """The parameters that ``event`` is about to update."""
        optimizer = self._optimizers[event.optimizer]
        rule = rule_for(type(optimizer))
        for indices, settings in zip(event.groups, event.settings, strict=True):
            settings = {key: plain(value) for key, value in settings.items()}
            for index in indices:
                parameter, name = self.flat.tensors[index], self.flat.names[index]
                if parameter.grad is None:
                    continue
                state = optimizer.state.get(parameter, {})
                if settings.get("fused") and "step" in state:
                    if (event.optimizer, index) not in self._counts:
                        self._counts[event.optimizer, index] = float(state["step"])
                    state = {**state, "step": torch.tensor(self._counts[event.optimizer, index])}
                yield Move(event.optimizer, name, rule, settings, state, parameter.detach(), parameter.grad.to_dense())

    def gradients_of(self, indices: Sequence[int]) -> dict[str, Tensor]:
        found = ((self.flat.names[index], self.flat.tensors[index].grad) for index in indices)
        return {name: gradient for name, gradient in found if gradient is not None}

    def check_state(self, recorded: State, earlier: Callable[[], State]) -> None:
        """Compares the weights with ``recorded``, relative to how far they have moved since ``earlier``."""
        step, weights, buffers = self.position - 1, recorded.parameters, self.flat.buffers()
        if not all(torch.equal(value.to(self.device), self.flat.parameters[name]) for name, value in weights.items()):
            rounding = math.sqrt(self.drift.eps) * distance(weights)
            moved = distance(weights, earlier().parameters) + 10 * rounding
            self.drift.check("weights", step, distance(weights, self.flat.parameters), moved)
        finite = {name: value for name, value in recorded.buffers.items() if value.isfinite().all()}
        self.drift.check("buffers", step, distance(finite, buffers), distance(finite))

    def _set_attributes(self, end: int, values: dict[str, Any]) -> None:
        """Numbers on modules that changed in training, at their first or last values unless ``values`` has them."""
        defaults = {name: ends[end] for name, ends in self.recording.manifest["attributes"].items()}
        self.flat.set_attributes(defaults | values)

    def _losses(self, event: Forward, check: bool) -> Tensor:
        buffers = None if event.keeps_buffers else self.flat.copy_buffers()
        losses = losses_of(self.forward(event))
        if buffers is not None:
            self.flat.set_buffers(buffers)
        if check:
            self._check_losses(event, losses)
        return losses

    def _backward(self, passes: list[Pass], observer: Observer) -> None:
        frozen = set.intersection(*(set(each.forward.mode.frozen) for each in passes))
        self.flat.set_mode(replace(passes[-1].forward.mode, frozen=tuple(frozen)))
        parameters = [parameter for parameter in self.flat.tensors if parameter.requires_grad]
        for parameter, gradient in zip(parameters, observer.gradients(passes, parameters), strict=True):
            if gradient is not None and parameter.grad is not None:
                parameter.grad = parameter.grad + gradient
            elif gradient is not None:  # a copy, since autograd may give one tensor to several parameters
                parameter.grad = gradient if gradient.is_sparse else torch.empty_like(parameter).copy_(gradient)

    def _update(self, event: Update, check: bool) -> None:
        optimizer, groups = self._optimizers[event.optimizer], zip(event.groups, event.settings, strict=True)
        owned = [index for indices in event.groups for index in indices]
        if check:
            gradients = list(self.gradients_of(owned).values())
            sizes = stacked_norms(gradients) if gradients else torch.zeros(0, device=self.device)
            self.reads.later(sizes, partial(self.drift.check_gradients, self.position, event.gradient_norm))
        for index in owned if self._counts else ():
            if (event.optimizer, index) in self._counts and self.flat.tensors[index].grad is not None:
                self._counts[event.optimizer, index] += 1
        optimizer.param_groups = [
            {**settings, **self._overrides(settings), "params": [self.flat.tensors[index] for index in indices]}
            for indices, settings in groups
        ]
        optimizer.step()

    def _edit(self, event: Clear | Scale | Clip) -> None:
        match event:
            case Clear(indices, to_none):
                for parameter in (self.flat.tensors[index] for index in indices):
                    parameter.grad = None if to_none or parameter.grad is None else torch.zeros_like(parameter.grad)
            case Scale(indices, factor):
                for gradient in self.gradients_of(indices).values():
                    gradient.mul_(factor)
            case Clip(indices, max_norm, norm_type):
                nn.utils.clip_grad_norm_([self.flat.tensors[index] for index in indices], max_norm, norm_type)

    def _check_losses(self, event: Forward, losses: Any) -> None:
        if not isinstance(losses, Tensor) or per_example(losses).shape != event.losses.shape:
            raise ReplayError(
                f"Step {self.position} replays with losses of another shape than the recorded {len(event.ids or ())} "
                "examples. Pass the loss that was recorded, which returns one loss for each example."
            )
        if event.mode.autocast:
            self.drift.eps = max(self.drift.eps, torch.finfo(DTYPES[event.mode.autocast]).eps ** 2)
        replayed = per_example(losses.detach()).flatten().clone()  # a loss may be a view of a parameter
        self.reads.later(replayed, partial(self.drift.check_losses, self.position, event))

    def _build(self, description: dict[str, Any]) -> Optimizer:
        kind = optimizer_class(description["class"])
        accepted = inspect.signature(kind).parameters
        defaults = {key: value for key, value in description["defaults"].items() if key in accepted}
        return kind(
            [self.flat.tensors[index] for index in description["parameters"]], **defaults | self._overrides(defaults)
        )

    def _overrides(self, settings: Settings) -> dict[str, Any]:
        """Capturing only serves CUDA graphs, and would tie the replay to a GPU."""
        return {"capturable": False} if settings.get("capturable") else {}

    def _placed(self, state: dict[str, Any], optimizer: Optimizer) -> dict[str, Any]:
        """Torch keeps counters on the CPU, except in fused optimizers."""
        counters = () if optimizer.defaults.get("fused") else ("step", "mu_product")
        movable = (key for key, value in state.items() if isinstance(value, Tensor))
        return state | {key: state[key].to("cpu" if key in counters else self.device) for key in movable}


def _cloned(state: dict[str, Any]) -> dict[str, Any]:
    return {key: clone(value) for key, value in state.items()}


def plain(value: Any) -> Any:
    """An optimizer's setting as Python numbers."""
    if isinstance(value, tuple | list):
        return tuple(map(plain, value))
    return value.item() if hasattr(value, "item") and math.prod(value.shape) == 1 else value
