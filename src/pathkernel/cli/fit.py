"""``pathkernel fit``."""

from pathlib import Path

from pathkernel.cli.data import read_labelled
from pathkernel.cli.models import describe, facts_about, save, train
from pathkernel.cli.options import Training
from pathkernel.cli.terminal import Result
from pathkernel.sklearn.storage import new_folder
from pathkernel.tabular.style import Style


def fit(path: Path, out: Path, training: Training, style: Style) -> Result:
    with new_folder(out) as draft:
        data = read_labelled(path, training, style)
        model = train(data, training)
        save(draft, model, data)
    facts = facts_about(model, data)
    closing = f"Trained on all examples, and wrote {out}. It contains the training data."
    return Result(facts | {"folder": str(out)}, [*describe(facts), closing])
