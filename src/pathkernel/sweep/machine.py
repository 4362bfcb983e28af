"""Sums the theorem's own kernel, as in "The kernel machine" of docs/method.md."""

import torch
from torch import Tensor

from pathkernel.core.errors import PathKernelError
from pathkernel.core.queries import Queries, check_finite
from pathkernel.gradients import ExampleGradients
from pathkernel.replay.replica import Replica
from pathkernel.results import KernelMachine, Subject
from pathkernel.sweep.contributions import ContributionSweep
from pathkernel.sweep.shares import Question
from pathkernel.sweep.tape import BackwardPass, Point, Tape


class _MachineSweep(ContributionSweep):
    def __init__(self, question: Question) -> None:
        super().__init__(question)
        self._output_routes = ExampleGradients(self.parameters)
        self._kernel = torch.zeros_like(self.contributions)

    def score(self, tape: Tape, entry: BackwardPass) -> None:
        super().score(tape, entry)
        assert entry.layerwise is not None
        Point(tape.before.parameters, entry.buffers).put_into(self.replica)
        self.replica.evaluate()
        values, weights = self.queries.output(self.replica.model, entry.forward.batch()), entry.weights
        if values.shape != weights.shape[:1]:
            raise PathKernelError("The output must also give one number for each example of a training batch.")
        if weights.ndim == 2:
            weights = weights.sum(1) / weights.ne(0).sum(1).clamp(min=1)
        reached = {*entry.layerwise.gradients, *entry.layerwise.rest}
        gradients = {name: each for name, each in self._output_routes(values, weights).items() if name in reached}
        for scores in self.layerwise_scores(gradients).values():
            self.credit(self._kernel, entry.forward, -scores)

    def results(self) -> dict[str, Tensor]:
        terms, kernel, contributions = self.terms(), self._kernel.T, self.contributions.T
        check_finite(kernel, self.queries.first, "kernel")
        return {
            "kernel": kernel,
            "coefficients": torch.where(kernel != 0, contributions / kernel, torch.nan),
            "bias": terms["initial"] + terms["regularization"] + terms["unattributed"],
            "prediction": terms["prediction"],
            "residual": terms["residual"],
            "contributions": contributions,
        }


def kernel_machine(replica: Replica, queries: Queries, subject: Subject, budget: int) -> KernelMachine:
    recording = replica.recording
    question = Question.of(replica, queries, budget, result_bytes=8 * (4 * len(recording.ids) + recording.steps))
    return KernelMachine(subject=subject.asked(queries), **question.answer("Summing the path kernel", _MachineSweep))
