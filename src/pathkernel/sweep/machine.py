"""The trained model in the form of Domingos's theorem."""

from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pathkernel.core.errors import PathKernelError
from pathkernel.core.ids import Id
from pathkernel.gradients import ExampleGradients
from pathkernel.replay.queries import Queries, check_finite
from pathkernel.sweep.contributions import ContributionSweep, account
from pathkernel.sweep.shares import Question
from pathkernel.sweep.tape import BackwardPass, Point, Tape


@dataclass(frozen=True, eq=False)
class KernelMachine:
    """``prediction = bias + (coefficients * kernel).sum(1)``, up to ``residual`` (Domingos, arXiv 2012.00152).

    Where the kernel vanishes, the coefficient is NaN, and the example's entry in ``contributions`` stands for the
    product.
    """

    kernel: Tensor
    """``(Q, N)``: the path kernel between each query and each training example."""
    coefficients: Tensor
    """``(Q, N)``: minus each example's loss derivative, averaged along the path with the kernel as the weight."""
    bias: Tensor
    """``(Q,)``: the untrained model's output, with the regularization and unattributed terms."""
    prediction: Tensor
    residual: Tensor
    contributions: Tensor = field(repr=False)
    ids: list[Id] = field(repr=False)


class _MachineSweep(ContributionSweep):
    def __init__(self, queries: Queries, confined: Collection[str]) -> None:
        super().__init__(queries, confined)
        self._output, self._output_routes = queries.output, ExampleGradients(self.parameters)
        self.kernel = torch.zeros_like(self.contributions)

    def score(self, tape: Tape, entry: BackwardPass) -> None:
        super().score(tape, entry)
        assert entry.layerwise is not None
        self.stand_at(Point(tape.before.parameters, entry.buffers))
        self.replica.evaluate()
        values, weights = self._output(self.replica.model, entry.forward.batch()), entry.weights
        if values.shape != weights.shape[:1]:
            raise PathKernelError("The output must also give one number for each example of a training batch.")
        if weights.ndim == 2:
            weights = weights.sum(1) / weights.ne(0).sum(1).clamp(min=1)
        taught = {*entry.layerwise.gradients, *entry.layerwise.rest}
        gradients = {name: each for name, each in self._output_routes(values, weights).items() if name in taught}
        for scores in self.layerwise_scores(gradients).values():
            self.kernel.index_add_(0, self.columns(entry), scores.T.double(), alpha=-1)

    def results(self) -> dict[str, Tensor]:
        terms, kernel, contributions = account(self), self.kernel.T, self.contributions.T
        check_finite(kernel, self.queries.first, "kernel")
        return {
            "kernel": kernel,
            "coefficients": torch.where(kernel != 0, contributions / kernel, torch.nan),
            "bias": terms["initial"] + terms["regularization"] + terms["unattributed"],
            "prediction": terms["prediction"],
            "residual": terms["residual"],
            "contributions": contributions,
        }


def kernel_machine(queries: Queries, budget: int) -> KernelMachine:
    recording = queries.replica.recording
    question = Question.of(queries, budget, 8 * (4 * len(recording.ids) + recording.steps))
    return KernelMachine(ids=recording.ids, **question.answer("Summing the path kernel", _MachineSweep))
