"""Runs recorded steps again, on a private copy of the model, with the real optimizers."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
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
from pathkernel.core.reductions import Split, trace, unreduced, with_losses
from pathkernel.optimizers import SPARSE_ROWS, Filter, Rule, Settings, find_rule, rule_for
from pathkernel.replay import backends
from pathkernel.replay.deferred import DeferredReads
from pathkernel.replay.drift import Drift, distance
from pathkernel.replay.edits import averaged, edited
from pathkernel.replay.mixed_precision import autocast_inside
from pathkernel.replay.optimizers import build_optimizer, plain, replayable
from pathkernel.store.codec import DTYPES
from pathkernel.store.events import Average, Backward, Buffers, Clear, Clip, Edit, Event, Forward, Scale, Update
from pathkernel.store.recording import Recording


@dataclass(frozen=True)
class Pass:
    """A forward pass as it takes part in one backward pass."""

    forward: Forward
    losses: Tensor
    weights: Tensor

    def reweighted(self, factor: Callable[[Id], float]) -> "Pass":
        """A row in which two examples are mixed takes the factors of both."""
        ids, mixture = self.forward.ids, self.forward.mixture
        if ids is None:
            return self
        values = list(map(factor, ids))
        for row, partner in enumerate(mixture.partners if mixture else ()):
            if partner != ids[row]:
                values[row] *= factor(partner)
        factors = to_device(torch.tensor(values, dtype=self.weights.dtype), self.weights.device)
        column = factors.view(-1, *(1,) * (self.weights.ndim - 1))
        return replace(self, weights=self.weights * column)


@dataclass(frozen=True)
class Move:
    """One parameter as its optimizer is about to update it. The tensors are the live ones."""

    optimizer: int
    name: str
    kind: type[Optimizer]
    settings: Settings
    state: dict[str, Any]
    parameter: Tensor
    gradient: Tensor

    @property
    def rule(self) -> Rule:
        """Raises, and names the questions that need one, if the optimizer has none."""
        return rule_for(self.kind)

    def filter(self) -> Filter:
        return self.rule(self.settings, self.state, self.parameter, self.gradient)


class Observer:
    """Looks at a replay, or changes the examples' weights in it."""

    def before(self, event: Event) -> None:
        """Called before each event."""

    def forward(self, event: Forward) -> Forward:
        """The pass to run in its place, such as one with other labels."""
        return event

    def buffers(self, event: Buffers) -> dict[str, Tensor]:
        """The values to give the buffers."""
        return event.values

    def gradients(self, passes: Sequence[Pass], parameters: Sequence[Tensor]) -> Sequence[Tensor | None]:
        """Does a backward pass. The graphs are kept, since a step may use them again."""
        live = [each for each in passes if each.losses.requires_grad]
        if not live or not parameters:
            return [None] * len(parameters)
        losses = [each.losses for each in live]
        weights = [each.weights for each in live]
        return torch.autograd.grad(losses, parameters, weights, retain_graph=True, allow_unused=True)


@dataclass(frozen=True)
class _Result:
    """A forward pass that waits for its backward passes."""

    forward: Forward
    losses: Tensor
    returned: Tensor  # the same, or the one number that the loss reduced them to
    split: Split | None


class Replica:
    """Owns ``model``, and moves it along the recorded path. ``loss`` gives one loss for each example.

    ``optimizers`` are the classes of the run's optimizers that are neither torch's nor registered.
    """

    def __init__(
        self,
        recording: Recording,
        model: nn.Module,
        loss: Loss,
        regularizer: Regularizer | None,
        optimizers: Sequence[type] = (),
    ) -> None:
        manifest = recording.manifest
        self.recording = recording
        self.model = model
        self.loss = unreduced(loss, time_first=manifest.time_first, is_reduced=True) if manifest.reduced else loss
        self.regularizer = regularizer
        self.flat = FlatModel(model)
        self.device = self.flat.device
        self.position = 0
        self.average: dict[str, Tensor] = {}  # the moving average. Its tensors are replaced, and never written to
        self.deploys_average = False  # whether questions are about that, and not about the optimizer's weights
        eps = max(torch.finfo(tensor.dtype).eps for tensor in self.flat.tensors if tensor.is_floating_point())
        self.drift = Drift(manifest, self.device, eps)
        self.reads = DeferredReads()  # the checks of a replay wait here
        self._given_loss = loss
        self._optimizers = [build_optimizer(each, self.flat.tensors, optimizers) for each in manifest.optimizers]
        self._counts: dict[tuple[int, int], float] = {}  # fused optimizers keep their own on the device
        if manifest.forward_autocast is not None:
            autocast_inside(model, DTYPES[manifest.forward_autocast])
            self._allow_rounding_of(manifest.forward_autocast)

    @property
    def trained(self) -> dict[str, Tensor]:
        return {name: self.flat.parameters[name] for name in self.recording.trained}

    @property
    def has_rules(self) -> bool:
        """Whether each optimizer's step can be stated as a filter."""
        return all(find_rule(type(optimizer)) is not None for optimizer in self._optimizers)

    def check_rules(self) -> None:
        """Refuses a question that needs the optimizers' filters, if one has no rule."""
        for optimizer in self._optimizers:
            rule_for(type(optimizer))

    @property
    def cudnn_draws_masks(self) -> bool:
        """Whether a recurrent layer's dropout is cuDNN's, whose masks no other implementation repeats."""
        return self.device.type == "cuda" and any(has_inner_dropout(module) for module in self.flat.modules)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Shields a replay from the caller's autograd and autocast modes, and the caller's generators from it."""
        with (
            randomness.undisturbed(self.device),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.compiler.set_stance("force_eager"),  # a compiled graph hides its layers
            backends.outside_autocast(self.device),
        ):
            yield

    def state(self) -> State:
        """The live tensors."""
        return replace(self.flat.state(self.recording.trained, self._optimizers), average=self.average)

    def snapshot(self) -> State:
        live = self.state()
        return State(
            self.flat.copy_parameters(live.parameters),
            self.flat.copy_buffers(),
            _cloned(live.gradients),
            [{name: _cloned(state) for name, state in states.items()} for states in live.optimizers],
            self.average,
        )

    def restore(self, state: State, position: int) -> None:
        self.flat.set_parameters(state.parameters)
        self.flat.set_buffers(state.buffers)
        for name, parameter in self.flat.parameters.items():
            gradient = state.gradients.get(name)
            parameter.grad = None if gradient is None else gradient.to(self.device, copy=True)
        for optimizer, states in zip(self._optimizers, state.optimizers, strict=True):
            optimizer.state.clear()
            for name, held in states.items():
                optimizer.state[self.flat.parameters[name]] = self._placed(_cloned(held), optimizer)
        self.average = {name: value.to(self.device) for name, value in state.average.items()}
        self.position = position
        self._counts = {}
        self.drift.resume()

    def seek(self, step: int) -> None:
        """Goes to the model after ``step`` steps, from the nearest checkpoint."""
        start, state = self.recording.latest_checkpoint(step)
        not_yet_trained = [name for name in self.recording.trained if name not in state.parameters]
        if not_yet_trained:
            initial = self.recording.checkpoint(0).parameters
            self.flat.set_parameters({name: initial[name] for name in not_yet_trained})
        self.restore(state, start)
        self.drift.restart()
        self.advance(step)

    def advance(self, step: int) -> None:
        with self.reads, self._as_recorded():
            while self.position < step:
                self.play()

    def play(self, observer: Observer | None = None, *, check: bool = True) -> None:
        """Takes the next step. ``check=False`` is for an observer that leaves the recorded path."""
        with self.reads, self._as_recorded():
            self._play(observer or Observer(), check)
        recorded = self.recording.checkpoint_if_kept(self.position) if check else None
        if recorded is not None:
            self.reads.fetch()
            self.check_state(recorded, lambda: self.recording.latest_checkpoint(self.position - 1)[1])

    def forward(self, event: Forward) -> Any:
        """Each example's loss, with any outputs, or the regulariser, under the event's modes and random numbers."""
        result, split = self._call(event)
        if event.ids is None:
            return result
        return with_losses(result, unsqueezed(losses_of(result), len(event.ids)) if split is None else split.losses)

    def evaluate(self) -> None:
        """Puts the model in eval mode, with gradients for the trained parameters alone."""
        frozen = set(range(len(self.flat.names))) - set(self.recording.manifest.trained)
        self.flat.set_mode(Mode(tuple(range(len(self.flat.modules))), tuple(frozen), None))
        ends = self.recording.manifest.attributes
        self.flat.set_attributes({name: last for name, (_, last) in ends.items()})

    def deploy(self) -> None:
        """As ``evaluate``, with the weights that questions are about. Seek before playing on."""
        self.evaluate()
        if self.deploys_average:
            parameters = {name: value for name, value in self.average.items() if name in self.flat.parameters}
            self.flat.set_parameters(parameters)
            self.flat.set_buffers(self.flat.buffers() | self.average)

    def plain_recurrence(self) -> AbstractContextManager:
        """cuDNN's recurrent layers have no gradient in eval mode, and no second derivative."""
        recurrent = self.device.type == "cuda" and any(isinstance(each, nn.RNNBase) for each in self.flat.modules)
        return backends.set_to({"cudnn.enabled": False} if recurrent else {})

    def export(self) -> nn.Module:
        """A copy of the model as deployed, with the parameters frozen that were never trained."""
        self.deploy()
        return copy_model(self.model)

    def moves(self, event: Update) -> Iterator[Move]:
        """The parameters that ``event`` is about to update."""
        optimizer = self._optimizers[event.optimizer]
        for indices, recorded in zip(event.groups, event.settings, strict=True):
            settings = {key: plain(value) for key, value in (optimizer.defaults | recorded).items()}
            for index in indices:
                parameter = self.flat.tensors[index]
                if parameter.grad is None:
                    continue
                state = self._state_before_update(event.optimizer, index, is_fused=bool(settings.get("fused")))
                name, gradient = self.flat.names[index], parameter.grad.to_dense()
                yield Move(event.optimizer, name, type(optimizer), settings, state, parameter.detach(), gradient)

    def gradients_of(self, indices: Sequence[int]) -> dict[str, Tensor]:
        found = ((self.flat.names[index], self.flat.tensors[index].grad) for index in indices)
        return {name: gradient for name, gradient in found if gradient is not None}

    def check_state(self, recorded: State, earlier: Callable[[], State]) -> None:
        """Compares the weights with ``recorded``, relative to how far they have moved since ``earlier``."""
        step, weights = self.position - 1, recorded.parameters
        if not all(torch.equal(value.to(self.device), self.flat.parameters[name]) for name, value in weights.items()):
            rounding = math.sqrt(self.drift.eps) * distance(weights)
            moved = distance(weights, earlier().parameters) + 10 * rounding
            self.drift.check("weights", step, distance(weights, self.flat.parameters), moved)
        finite = {name: value for name, value in recorded.buffers.items() if value.isfinite().all()}
        self.drift.check("buffers", step, distance(finite, self.flat.buffers()), distance(finite))

    def _as_recorded(self) -> AbstractContextManager:
        manifest = self.recording.manifest
        settings = dict(manifest.backends)
        if manifest.environment["device"] == self.device.type == "cpu":
            settings["threads"] = min(1024, settings.get("threads", manifest.environment["threads"]))
        else:
            settings.pop("threads", None)
        return backends.set_to(settings)

    def _play(self, observer: Observer, check: bool) -> None:
        step = self.recording.step(self.position)
        last_uses = {number: event for event in step if isinstance(event, Backward) for number in event.forwards}
        results: dict[int, _Result] = {}
        forwards = 0
        for event in step:
            observer.before(event)
            match event:
                case Forward():
                    results[forwards] = self._forward(observer.forward(event), check)
                    forwards += 1
                case Backward():
                    self._backward(event, [results[number] for number in event.forwards], observer, check)
                    results = {number: each for number, each in results.items() if last_uses[number] is not event}
                case Update():
                    self._update(event, check)
                case Buffers():
                    self.flat.set_buffers(observer.buffers(event))
                case Edit():
                    with torch.no_grad():
                        self.flat.set_parameters(edited(event, self.flat.parameters))
                case Average():
                    self.average = averaged(event, self.average, self.flat.parameters, self.flat.buffers())
                case _:
                    self._edit_gradients(event)
        self.position += 1

    def _call(self, event: Forward) -> tuple[Any, Split | None]:
        manifest = self.recording.manifest
        self.flat.set_mode(event.mode)
        self.flat.set_attributes({name: first for name, (first, _) in manifest.attributes.items()} | event.attributes)
        batch = event.batch()
        randomness.restore(event.random, self.device)
        dtype = DTYPES.get(event.mode.autocast or "")
        with torch.autocast(self.device.type, dtype, dtype is not None, event.mode.autocast_cache):
            if event.is_penalty_in_loss:
                return trace(self._given_loss, self.model, batch).penalty(), None
            if event.ids is None:
                if self.regularizer is None:
                    raise PathKernelError("This run was trained with a regulariser. Give it to load as `regularizer=`.")
                return self.regularizer(self.model), None
            if not manifest.reduced:
                return self._given_loss(self.model, batch), None
            traced = trace(self._given_loss, self.model, batch)
            if traced.root is None:
                return traced.result, None
            return traced.result, traced.split(len(event.ids), time_first=manifest.time_first)

    def _forward(self, event: Forward, check: bool) -> _Result:
        buffers = None if event.keeps_buffers else self.flat.copy_buffers()
        result, split = self._call(event)
        if buffers is not None:
            self.flat.set_buffers(buffers)
        returned = losses_of(result)
        losses = unsqueezed(returned, len(event.ids or ())) if split is None else split.losses
        if check and split is not None and self._was_compiled:  # then only the reduced loss was seen
            self._check_losses(event, returned.expand(len(losses)))
        elif check:
            self._check_losses(event, losses)
        return _Result(event, losses, returned, split)

    @property
    def _was_compiled(self) -> bool:
        return "compiler" in self.recording.manifest.environment

    def _backward(self, event: Backward, results: list[_Result], observer: Observer, check: bool) -> None:
        passes, as_trained = self._passes(event, results, check)
        frozen = set.intersection(*(set(each.forward.mode.frozen) for each in passes))
        self.flat.set_mode(replace(passes[-1].forward.mode, frozen=tuple(frozen)))
        parameters = [parameter for parameter in self.flat.tensors if parameter.requires_grad]
        repeats_rounding = check and event.reduced_weights is not None
        if not repeats_rounding or type(observer).gradients is not Observer.gradients:
            gradients = observer.gradients(passes, parameters)
        if repeats_rounding:
            gradients = Observer().gradients(as_trained, parameters)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            if gradient is None:
                continue
            if parameter.grad is not None:
                parameter.grad = parameter.grad + gradient
            elif gradient.is_sparse:
                parameter.grad = gradient
            else:  # a copy, since autograd may give one tensor to several parameters
                parameter.grad = torch.empty_like(parameter).copy_(gradient)

    def _passes(self, event: Backward, results: list[_Result], check: bool) -> tuple[list[Pass], list[Pass]]:
        """Through each example's loss, and as the loop went: through the one number, where that rounds otherwise."""
        passes, as_trained = [], []
        reduced_weights = event.reduced_weights or [None] * len(results)
        for result, weights, reduced_weight in zip(results, event.weights, reduced_weights, strict=True):
            weights = to_device(weights, self.device)
            if reduced_weight is not None:
                reduced_weight = to_device(reduced_weight, self.device)
            if result.split is not None and reduced_weight is not None and not check:
                weights = result.split.weights(reduced_weight)  # under class weights, other labels have another divisor
            elif result.split is not None and self._was_compiled:
                weights = result.split.weights(weights.sum())
            passes.append(Pass(result.forward, result.losses, weights))
            if reduced_weight is not None:
                as_trained.append(Pass(result.forward, result.returned, reduced_weight))
            elif not result.forward.is_penalty_in_loss:
                as_trained.append(passes[-1])
        return passes, as_trained

    def _update(self, event: Update, check: bool) -> None:
        optimizer = self._optimizers[event.optimizer]
        owned = [index for indices in event.groups for index in indices]
        if check:
            gradients = list(self.gradients_of(owned).values())
            sizes = stacked_norms(gradients) if gradients else torch.zeros(0, device=self.device)
            self.reads.later(sizes, partial(self.drift.check_gradients, self.position, event.gradient_norm))
        for index in owned if self._counts else ():
            if (event.optimizer, index) in self._counts and self.flat.tensors[index].grad is not None:
                self._counts[event.optimizer, index] += 1
        optimizer.param_groups = []
        for indices, settings in zip(event.groups, event.settings, strict=True):
            group = replayable(optimizer.defaults | settings)  # another torch may want settings that are not recorded
            optimizer.param_groups.append(group | {"params": [self.flat.tensors[index] for index in indices]})
        randomness.restore(event.random or {}, self.device)
        optimizer.step()

    def _state_before_update(self, number: int, index: int, *, is_fused: bool) -> dict[str, Any]:
        parameter = self.flat.tensors[index]
        state = self._optimizers[number].state.get(parameter, {})
        if is_fused and "step" in state:
            if (number, index) not in self._counts:
                self._counts[number, index] = float(state["step"])
            state = state | {"step": torch.tensor(self._counts[number, index])}
        if parameter.grad is not None and parameter.grad.is_sparse:
            state = state | {SPARSE_ROWS: parameter.grad.coalesce().indices()}
        return state

    def _edit_gradients(self, event: Clear | Scale | Clip) -> None:
        parameters = [self.flat.tensors[index] for index in event.parameters]
        match event:
            case Clear():
                for parameter in parameters:
                    is_zeroed = parameter.grad is not None and not event.to_none
                    parameter.grad = torch.zeros_like(parameter.grad) if is_zeroed else None  # type: ignore[arg-type]
            case Scale():
                for gradient in self.gradients_of(event.parameters).values():
                    gradient.mul_(event.factor)
            case Clip():
                nn.utils.clip_grad_norm_(parameters, event.max_norm, event.norm_type)

    def _check_losses(self, event: Forward, losses: Any) -> None:
        if not isinstance(losses, Tensor) or per_example(losses).shape != event.losses.shape:
            raise ReplayError(
                f"Step {self.position} replays with losses of another shape than the recorded {len(event.ids or ())} "
                "examples. Pass the loss that was recorded."
            )
        if event.mode.autocast:
            self._allow_rounding_of(event.mode.autocast)
        replayed = per_example(losses.detach()).flatten().clone()  # a loss may be a view of a parameter
        self.reads.later(replayed, partial(self.drift.check_losses, self.position, event))

    def _allow_rounding_of(self, dtype: str) -> None:
        self.drift.eps = max(self.drift.eps, torch.finfo(DTYPES[dtype]).eps ** 2)

    def _placed(self, state: dict[str, Any], optimizer: Optimizer) -> dict[str, Any]:
        """Torch keeps counters on the CPU, except in fused optimizers."""
        counters = () if optimizer.defaults.get("fused") else ("step", "mu_product")
        for key, value in state.items():
            if isinstance(value, Tensor):
                state[key] = value.to("cpu" if key in counters else self.device)
        return state


def has_inner_dropout(module: nn.Module) -> bool:
    return isinstance(module, nn.RNNBase) and module.dropout > 0 and module.num_layers > 1


def _cloned(state: dict[str, Any]) -> dict[str, Any]:
    return {key: clone(value) for key, value in state.items()}
