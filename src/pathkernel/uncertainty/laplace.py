"""The linearised posterior of a trained network."""

import dataclasses
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor, nn

from pathkernel.core.batches import Batch
from pathkernel.core.data import Data, blocks
from pathkernel.core.errors import PathKernelError
from pathkernel.core.evaluation import without_autocast
from pathkernel.core.memory import Size, memory_budget
from pathkernel.kernels.base import as_batch
from pathkernel.kernels.columns import Columns, with_columns
from pathkernel.uncertainty.averaging import rows_at_once
from pathkernel.uncertainty.curvature import Curvature, FunctionSpace, WeightSpace, float64_device, in_float64
from pathkernel.uncertainty.evidence import LinearEvidence, held_out_factor
from pathkernel.uncertainty.examples import LabelledData
from pathkernel.uncertainty.fitting import DataSummary, fit_curvature
from pathkernel.uncertainty.kronecker import Kronecker
from pathkernel.uncertainty.likelihoods import Likelihood, Regression, check_likelihood
from pathkernel.uncertainty.network import LinearisedNetwork, Sizes
from pathkernel.uncertainty.predictions import Prediction, concatenate
from pathkernel.uncertainty.priors import check_positive

_FORMS: tuple[type[Curvature], ...] = (WeightSpace, FunctionSpace, Kronecker)  # a saved state holds an index into this
_CALIBRATION_VALUES = 100_000  # held-out examples times latent values; one factor needs no more


@dataclass(frozen=True, eq=False)
class Posterior:
    """A Gaussian over a network's weights, centred on the trained ones. `posterior` makes it."""

    prior_std: float
    _noise: Tensor = field(repr=False)  # for each latent value, what `Likelihood.predict` takes
    _ridge: float = field(repr=False)
    _curvature: Curvature = field(repr=False)
    _network: LinearisedNetwork = field(repr=False)
    _memory: int = field(repr=False)
    _columns: Sequence[Columns] = field(repr=False)  # of the training inputs, and of the targets

    @property
    def form(self) -> str:
        """``"weight space"`` or ``"function space"``, which are exact, or ``"kronecker"``."""
        return self._curvature.form

    @without_autocast()
    def predict(self, inputs: Batch) -> Prediction:
        """The predictive distribution.

        Args:
            inputs: A batch of N of the model's inputs. If both they and the training inputs are data frames, columns
                are matched by name.

        Returns:
            A Normal, a Bernoulli or a Categorical with one marginal for each input, in float64 on the CPU. It also
            has ``noise`` and ``model_uncertainty``.

        Raises:
            PathKernelError: If the model fails on the inputs, or a column is missing.
        """
        inputs = as_batch(with_columns(inputs, self._columns[0]))
        moments = (self._moments(block) for block in blocks(inputs, self._rows(self._network.sizes(inputs))))
        return concatenate([self._prediction(*block, self._noise) for block in moments])

    @without_autocast()
    def calibrated(self, held_out: Data) -> "Posterior":
        """This posterior with its noise, or a classifier's temperature, fitted to examples that training never saw.

        Args:
            held_out: ``(inputs, targets)``, a Dataset or a DataLoader.

        Returns:
            A new posterior. This one is left as it is.
        """
        data = LabelledData(held_out, self._columns)
        summary = DataSummary.of(self._network, data, self._memory)
        stride = math.ceil(summary.examples * summary.sizes.latents / _CALIBRATION_VALUES)
        moments = [(self._moments(inputs), y) for inputs, y in data.blocks(self._rows(summary.sizes), stride)]

        def predictions(factor: float) -> Iterator[tuple[Prediction, Tensor]]:
            return ((self._prediction(*block, factor * self._noise), targets) for block, targets in moments)

        return dataclasses.replace(self, _noise=held_out_factor(predictions) * self._noise)

    def state_dict(self) -> dict[str, Tensor]:
        """Everything but the model and the likelihood, as tensors that safetensors can save.

        In function space, they reveal the training inputs.
        """
        numbers = {"form": _FORMS.index(type(self._curvature)), "prior_std": self.prior_std, "ridge": self._ridge}
        state = {name: torch.tensor(value, dtype=torch.float64) for name, value in numbers.items()}
        state |= {"noise": self._noise, "weights": _fingerprint(self._network)}
        state["columns"] = torch.tensor(list(json.dumps(self._columns).encode()), dtype=torch.uint8)
        state |= {f"curvature.{name}": tensor for name, tensor in self._curvature.tensors().items()}
        return {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in state.items()}

    @classmethod
    def from_state_dict(
        cls, state: Mapping[str, Tensor], model: nn.Module, likelihood: Likelihood, *, memory: Size | None = None
    ) -> "Posterior":
        """The posterior that gave ``state``.

        Args:
            state: What `state_dict` returned.
            model: The model, with the weights that the posterior was fitted to and the same layers frozen.
            likelihood: The one that it was fitted with.
            memory: The bytes to work in, such as ``"2GB"``.

        Raises:
            PathKernelError: If the state is incomplete, or belongs to other weights.
        """
        network = LinearisedNetwork(model, check_likelihood(likelihood))
        tensors = {}
        for name, tensor in state.items():
            device = float64_device(network.device) if tensor.dtype == torch.float64 else network.device
            tensors[name.removeprefix("curvature.")] = tensor.to(device)
        columns = json.loads(bytes(state["columns"].tolist())) if "columns" in state else [[], []]
        try:
            saved, found = state["weights"].cpu(), _fingerprint(network)
            if saved.shape != found.shape or not torch.allclose(saved, found, rtol=1e-9):
                raise PathKernelError(
                    "This posterior belongs to other weights. Load the model's saved state first, with the same "
                    "layers frozen."
                )
            curvature = _FORMS[int(state["form"])].restore(tensors, network.weights)
            prior_std, noise, ridge = float(state["prior_std"]), state["noise"].cpu(), float(state["ridge"])
        except LookupError as error:
            raise PathKernelError(f"The state is incomplete ({error}). Give all of Posterior.state_dict().") from None
        return cls(prior_std, noise, ridge, curvature, network, memory_budget(memory, network.device), columns)

    def _rows(self, sizes: Sizes) -> int:
        return sizes.block(sizes.latents, self._memory, self._curvature.workspace + sizes.latents)

    def _prediction(self, outputs: Tensor, covariance: Tensor, noise: Tensor) -> Prediction:
        parts = blocks((outputs, covariance), rows_at_once(covariance.shape[1]))
        return concatenate([self._network.likelihood.predict(mean, spread, noise) for mean, spread in parts])

    def _moments(self, inputs: Batch) -> tuple[Tensor, Tensor]:
        outputs, jacobian = self._network.jacobian(inputs)
        covariance = self._curvature.covariance(jacobian, self._ridge) * (self._ridge * self.prior_std**2)
        return outputs.cpu().double(), covariance.cpu()


@without_autocast()
def posterior(
    model: nn.Module,
    data: Data,
    likelihood: Likelihood,
    *,
    prior_std: float | None = None,
    method: Literal["auto", "exact", "kronecker"] = "auto",
    memory: Size | None = None,
) -> Posterior:
    """Error bars for a trained ``model``, from the ``data`` that it was trained on.

    The outputs at x are Gaussian, with the model's own outputs as their mean and the covariance
    ``J(x) (H + I / prior_std²)⁻¹ J(x)ᵀ``. J is the Jacobian with respect to the weights, and H is the Gauss-Newton
    curvature of the summed loss. This is the Gaussian process on the network's tangent kernel (Immer et al. 2021,
    arXiv 2008.08400).

    Args:
        model: A module that returns ``(N,)`` or ``(N, outputs)``. It is copied, and evaluated without dropout. Frozen
            weights count as certain, unless all are frozen.
        data: ``(inputs, targets)``, a Dataset or a DataLoader.
        likelihood: The one of `pathkernel.likelihoods` that matches the training loss.
        prior_std: The standard deviation of the prior on each weight. By default the evidence sets it.
        method: ``"auto"`` is exact where that fits in ``memory`` and takes seconds, and Kronecker-factored beyond.
        memory: The bytes to work in, such as ``"2GB"``.

    Returns:
        A `Posterior`, whose ``predict(inputs)`` gives a ``torch.distributions`` object.

    Raises:
        PathKernelError: If the targets do not suit the likelihood, ``method="exact"`` does not fit in ``memory``, or
            the model's output is random, not finite, without a gradient, or depends on other examples of the batch.

    Examples:
        >>> from pathkernel.uncertainty.likelihoods import Gaussian
        >>> model, x = nn.Linear(1, 1), torch.linspace(-1, 1, 50)[:, None]
        >>> y = model(x).detach() + 0.1 * torch.randn(50, 1)
        >>> near, far = posterior(model, (x, y), Gaussian()).predict(torch.tensor([[0.0], [30.0]])).model_uncertainty
        >>> bool(far > 100 * near)
        True
    """
    check_positive(prior_std=prior_std)
    if method not in ("auto", "exact", "kronecker"):
        raise PathKernelError(f"method must be 'auto', 'exact' or 'kronecker', but got {method!r}.")
    network, examples = LinearisedNetwork(model, check_likelihood(likelihood)), LabelledData(data)
    budget = memory_budget(memory, network.device)
    summary = DataSummary.of(network, examples, budget)
    units = summary.errors if likelihood.fits_noise else torch.ones_like(summary.errors)
    curvature = fit_curvature(network, examples, summary, units=units, method=method, memory=budget)
    mean_square = float(_fingerprint(network)[:, 0].sum()) / network.count
    linearised = LinearEvidence(
        *curvature.spectrum(network.weights), mean_square, summary.examples * summary.sizes.rank
    )
    precision, ridge = linearised.fit(
        precision=None if prior_std is None else prior_std**-2,
        noise=None if likelihood.fits_noise else likelihood.stated_noise,
    )
    noise = units * (ridge / precision) if isinstance(likelihood, Regression) else units
    return Posterior(precision**-0.5, noise, ridge, curvature, network, budget, examples.columns)


def _fingerprint(network: LinearisedNetwork) -> Tensor:
    """The sum of squares and the sum of each parameter."""
    weights = (in_float64(weight) for weight in network.weights.values())
    return torch.stack([torch.stack([weight.square().sum(), weight.sum()]) for weight in weights]).cpu()
