"""A trained model in the form of Domingos's theorem."""

from dataclasses import dataclass

from torch import Tensor

from pathkernel.results.scores import Scores


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class KernelMachine(Scores, saved_as="kernel machine"):
    """``prediction = bias + (coefficients * kernel).sum(1)``, up to ``residual`` (Domingos, arXiv 2012.00152).

    ``top``, ``to_frame``, ``by_group`` and ``report`` show the products, which are the contributions.
    """

    kind = "contributions"
    kernel: Tensor
    """``(Q, N)``: the path kernel between each query and each training example."""
    coefficients: Tensor
    """``(Q, N)``: minus each example's loss derivative, averaged along the path with the kernel as the weight.

    It is NaN where the kernel vanishes.
    """
    bias: Tensor
    """``(Q,)``: the untrained model's output, with the regularization and unattributed terms."""
    prediction: Tensor
    """``(Q,)``: the output of the trained model."""
    residual: Tensor
    """``(Q,)``: rounding, and drift in the replay."""
    contributions: Tensor
    """``(Q, N)``: ``coefficients * kernel``, also where the kernel vanishes."""

    @property
    def _matrix(self) -> Tensor:
        return self.contributions

    def _summary(self) -> str:
        return f"Kernel machine for {self._count} predictions, on {len(self.ids)} training examples"
