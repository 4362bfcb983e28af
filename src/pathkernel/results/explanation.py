"""A prediction split into its parts."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from pathkernel.core.errors import PathKernelError
from pathkernel.core.ids import Id, selected_ids
from pathkernel.report import Ranking, View, Waterfall, rank
from pathkernel.results.saving import LIVE
from pathkernel.results.scores import Scores, per_query

_PERIODS_SHOWN = 40


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Explanation(Scores, saved_as="explanation"):
    """``prediction = initial + contributions.sum(1) + regularization + unattributed + residual``.

    Contributions say what happened in training. They do not say what would happen without an example: ask
    ``run.effects`` for that. Where only some steps are explained, ``initial`` and ``prediction`` are the outputs
    before and after those.
    """

    kind = "contributions"
    prediction: Tensor
    """``(Q,)``: the output of the trained model."""
    initial: Tensor
    """``(Q,)``: the output of the untrained model."""
    contributions: Tensor
    """``(Q, N)``: how far each example pushed the output up."""
    regularization: Tensor
    """``(Q,)``: weight decay of the initial weights, and the regulariser's share."""
    unattributed: Tensor
    """``(Q,)``: what no recorded gradient caused, such as moving buffers, edited weights and earlier momentum."""
    residual: Tensor
    """``(Q,)``: rounding, and drift in the replay."""
    closed: Tensor
    """``(Q,)``: the share of the output's movement that quadrature missed, and that was added along each step."""
    drift: float
    """The largest relative difference between the replay and the recording. 0 if they agree bit for bit."""
    parameters: list[str]
    by_parameter: Tensor  # (Q, parameters)
    first_step: int
    by_step: Tensor  # (Q, steps)
    by_period: Tensor | None  # (Q, periods, N), where that is small
    split_by_token: Callable[[list[Id]], dict[Id, Tensor]] | None = field(default=None, metadata=LIVE)

    @property
    def total_for(self) -> Tensor:
        """``(Q,)``: the sum of the positive contributions."""
        return torch.stack([row.clamp(min=0).sum() for row in self.contributions])

    @property
    def total_against(self) -> Tensor:
        """``(Q,)``: the sum of the negative contributions."""
        return torch.stack([row.clamp(max=0).sum() for row in self.contributions])

    @property
    def relative_residual(self) -> Tensor:
        """``(Q,)``: the residual's size, as a share of the summed sizes of all terms."""
        sizes = self.totals().drop(columns="prediction").abs().sum(axis=1).to_numpy(copy=True)
        return (self.residual.abs() / torch.from_numpy(sizes)).nan_to_num()

    def totals(self) -> pd.DataFrame:
        """A row for each query, whose parts add up to its prediction."""
        parts = {"initial": self.initial, "for": self.total_for, "against": self.total_against}
        parts |= {name: getattr(self, name) for name in ("regularization", "unattributed", "residual", "prediction")}
        return per_query(torch.stack(list(parts.values()), 1), list(parts))

    def by_layer(self) -> pd.DataFrame:
        """The contributions that came through each layer: a row for each query, a column for each layer."""
        layers = [name.rpartition(".")[0] or name for name in self.parameters]
        table = per_query(self.by_parameter, pd.Index(layers, name="layer"))
        return table.T.groupby(level=0, sort=False).sum().T

    def over_time(self) -> pd.DataFrame:
        """The contributions of each step's batch: a row for each query, a column for each step."""
        steps = pd.RangeIndex(self.first_step, self.first_step + self.by_step.shape[1], name="step")
        return per_query(self.by_step, steps)

    def tokens(self, ids: Iterable[Id]) -> dict[Id, Tensor]:
        """Splits some examples' contributions by the tokens of their loss, at the cost of another sweep.

        Args:
            ids: The examples.

        Returns:
            For each id, ``(Q, tokens)`` scores that add up to its contributions.

        Raises:
            PathKernelError: If the loss is not per token, or the explanation was loaded from a file.
        """
        if self.split_by_token is None:
            raise PathKernelError("This explanation was saved, and holds no model. Call tokens() before saving.")
        return self.split_by_token(selected_ids(ids, self.ids))

    @property
    def _matrix(self) -> Tensor:
        return self.contributions

    def _summary(self) -> str:
        queries, examples = self.contributions.shape
        table = self.totals().to_string(max_rows=6, float_format="{:.4g}".format)
        return f"Explanation of {queries} predictions by {examples} training examples\n\n{table}"

    def _ranking(self, row: int, show: Callable[[int], View], top: int) -> Ranking:
        periods = self.by_period
        over_time = None if periods is None else lambda column: periods[row, :, column].numpy()
        return rank(self.kind, self.contributions[row], self.ids, show, top=top, over_time=over_time)

    def _details(self, row: int) -> dict[str, Any]:
        scores, steps = self.contributions[row].double(), self.by_step[row]
        sides = scores.clamp(min=0).sum(), scores.clamp(max=0).sum()
        parts = self.initial[row], *sides, self.regularization[row], self.unattributed[row], self.residual[row]
        layers = self.by_layer().iloc[row]
        periods = steps.tensor_split(min(_PERIODS_SHOWN, len(steps)))
        return {
            "waterfall": Waterfall(*map(float, parts)),
            "by_layer": dict(zip(_short(list(layers.index)), layers, strict=True)),
            "over_time": [float(period.sum()) for period in periods],
        }


def _short(layers: list[str]) -> list[str]:
    """Without the prefix that all share, so that a chart has room for what differs."""
    levels = zip(*(name.split(".")[:-1] for name in layers), strict=False)
    shared = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
    names = (".".join(name.split(".")[shared:]) for name in layers)
    return [f"Layer {name}" if name.isdigit() else name for name in names]
