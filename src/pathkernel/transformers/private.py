"""Every private name of Transformers, Accelerate, Datasets and TRL that the adapter uses.

Each has a test that fails if the library stops using it: in tests/stacks/test_transformers_private.py or, for TRL's,
in test_transformers_subclasses.py.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

# Methods of the Trainer that a recording wraps.
SAVE_CHECKPOINT = "_save_checkpoint"
LOAD_BEST_MODEL = "_load_best_model"


def attention_of(config: Any) -> str | None:
    return config._attn_implementation


def from_config(kind: Any, config: Any, dtype: torch.dtype, attention: str | None) -> nn.Module:
    return kind._from_config(config, dtype=dtype, attn_implementation=attention)


def checkpoints_reentrantly(model: nn.Module) -> bool:
    for module in model.modules():
        function = getattr(module, "_gradient_checkpointing_func", None)
        if getattr(function, "keywords", {}).get("use_reentrant"):
            return True
    return False


def forward_without_autocast(model: nn.Module) -> Callable[..., Any] | None:
    """The ``forward`` that Accelerate has wrapped in mixed precision, if it has."""
    return vars(model).get("_original_forward")


def rows_before_filtering(dataset: Any) -> list[int] | None:
    """Where the rows of a ``datasets.Dataset`` stood at its last ``map``. None if they have not moved since."""
    indices = dataset._indices
    return None if indices is None else indices.column(0).to_pylist()


def prepare_preferences(trainer: Any, dataset: Any) -> Any:
    """Tokenises rows with ``chosen`` and ``rejected``, as TRL's DPOTrainer or RewardTrainer did its training data."""
    return trainer._prepare_dataset(dataset, trainer.processing_class, trainer.args, "query")
