"""A ``transformers.Trainer`` that records what it does."""

import os
from pathlib import Path
from typing import Any

import transformers

from pathkernel.core.losses import Loss
from pathkernel.core.memory import Size
from pathkernel.transformers.recording import record, run_folder
from pathkernel.transformers.refusals import check_arguments


class Trainer(transformers.Trainer):
    """A ``transformers.Trainer`` on which ``record`` has been called. It trains as the stock one does.

    Args:
        model: As for ``transformers.Trainer``.
        args: As for ``transformers.Trainer``.
        *others: As for ``transformers.Trainer``.
        run_dir: Where to record. By default ``output_dir/_run``. The folder contains the training data.
        loss: ``loss(model, batch)``, to train on in place of the model's loss. It returns one number, or one for each
            example or token, of which the mean is taken.
        disk: The budget for the recording's checkpoints, such as ``"5GB"``.
        **options: As for ``transformers.Trainer``.

    Raises:
        PathKernelError: If a setting cannot be recorded, such as DeepSpeed.

    Examples:
        >>> Trainer(model, TrainingArguments("out"), train_dataset=data).train()  # doctest: +SKIP
    """

    def __init__(
        self,
        model: Any = None,
        args: transformers.TrainingArguments | None = None,
        *others: Any,
        run_dir: str | os.PathLike[str] | None = None,
        loss: Loss | None = None,
        disk: Size | None = None,
        **options: Any,
    ) -> None:
        if args is not None:
            check_arguments(args)
        super().__init__(model, args, *others, **options)
        self._run_dir = run_dir
        record(self, run_dir, loss=loss, disk=disk)

    @property
    def run_dir(self) -> Path:
        """The folder that the run is recorded into."""
        return run_folder(self.args, self._run_dir)
