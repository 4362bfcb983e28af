"""The linear datamodeling score (LDS): how well scores predict real retraining on random subsets."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from scipy.stats import rankdata

FRESH_SEEDS = 3


@dataclass(frozen=True)
class Protocol:
    """ "same" keeps the seed and order and weights the dropped examples zero. "fresh" averages new seeds."""

    retraining: str
    dropped: float

    def __str__(self):
        return f"{self.retraining} {self.dropped:.0%}"

    def mask(self, examples, number):
        """True for the examples that subset `number` drops."""
        order = torch.randperm(examples, generator=torch.Generator().manual_seed(number))
        return order < round(self.dropped * examples)

    def outcome(self, workload, number):
        """The queries' outputs after plain training without that subset. It uses nothing of pathkernel."""
        kept = ~self.mask(len(workload.data[0]), number)
        if self.retraining == "same":
            models = [workload.train(weights=kept.float())]
        else:
            models = [workload.subset(kept).train(seed=1 + FRESH_SEEDS * number + k) for k in range(FRESH_SEEDS)]
        with torch.no_grad():
            return torch.stack([workload.output(model, workload.queries()) for model in models]).mean(0)

    def truth(self, workload, subsets, cache):
        """Masks (subsets, N) and outcomes (subsets, Q). Each outcome is kept in `cache`, since they take long."""
        outcomes = []
        for number in range(subsets):
            path = Path(cache) / f"{workload.name}, {self}, {number}.npy"
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                np.save(path, self.outcome(workload, number).numpy())
            outcomes.append(np.load(path))
        masks = torch.stack([self.mask(len(workload.data[0]), number) for number in range(subsets)])
        return masks.numpy(), np.stack(outcomes)


def lds(scores, masks, outcomes, resamples=300):
    """The mean over queries of the Spearman correlation, and a 95% interval from resampling subsets and queries."""
    predicted, outcomes = -(masks @ np.asarray(scores, dtype=float).T), outcomes[:, : len(scores)]

    def score(subsets, queries):
        a, b = (rankdata(each[subsets][:, queries], axis=0) for each in (predicted, outcomes))
        a, b = a - a.mean(0), b - b.mean(0)
        return np.mean((a * b).sum(0) / np.sqrt((a * a).sum(0) * (b * b).sum(0)))

    random = np.random.default_rng(0)
    draws = [score(*(random.integers(size, size=size) for size in predicted.shape)) for _ in range(resamples)]
    return score(slice(None), slice(None)), 1.96 * np.std(draws)


def slope(scores, masks, outcomes):
    """Real differences between the subsets' outputs, for each unit of predicted difference."""
    predicted, outcomes = -(masks @ np.asarray(scores, dtype=float).T), outcomes[:, : len(scores)]
    predicted, outcomes = predicted - predicted.mean(0), outcomes - outcomes.mean(0)
    return (predicted * outcomes).sum() / (predicted**2).sum()
