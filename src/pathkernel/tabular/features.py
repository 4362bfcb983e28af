"""A table as the network's inputs."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import torch

from pathkernel.core.errors import PathKernelError
from pathkernel.tabular.columns import Category, Encoder, date_encoders, number_encoders, time_encoders
from pathkernel.tabular.images import Patches
from pathkernel.tabular.kinds import Kind, is_constant, is_identifier, kind_of
from pathkernel.tabular.pretrained import Backbone, Pretrained, backbone
from pathkernel.tabular.spelling import require_columns
from pathkernel.tabular.text import Terms

Inputs = dict[str, torch.Tensor]
"""Those of ``numbers``, ``ranks``, ``codes``, ``terms``, ``weights`` and ``vectors`` that the table has."""

IDENTIFIER, CONSTANT = "an identifier", "the same in every row"
DECLARED_KINDS = "pathkernel.kinds"
"""The entry of a table's ``attrs`` that maps columns to their kinds, where those are not to be inferred."""


@dataclass(frozen=True)
class Features:
    """``kinds`` holds the columns in use, and ``ignored`` the reason why each other one is not."""

    kinds: dict[str, Kind]
    ignored: dict[str, str]
    encoders: list[Encoder]

    @classmethod
    def fit(cls, table: pd.DataFrame, *, keep: Collection[str], encoder: str | None, seed: int) -> Self:
        require_columns(keep, table.columns)
        declared = table.attrs.get(DECLARED_KINDS, {})
        kinds = {name: declared.get(name) or kind_of(table[name]) for name in table.columns}
        ignored = useless_columns(table, kinds, keep={*keep, *declared})
        kinds = {name: kind for name, kind in kinds.items() if name not in ignored}
        model = None if encoder is None else backbone(encoder)
        if model is not None and model.kind not in kinds.values():
            raise PathKernelError(f"The encoder {encoder!r} reads {model.kind}s, but the data has none. Leave it out.")
        random = np.random.default_rng(seed)
        encoders = [found for name in kinds for found in encoders_for(table[name], kinds[name], model, random)]
        return cls(kinds, ignored, encoders)

    def __call__(self, table: pd.DataFrame) -> Inputs:
        require_columns(self.kinds, table.columns)
        parts = defaultdict(list)
        starts: Counter[str] = Counter()  # all columns' codes share one embedding table, and so do their terms
        for encoder in self.encoders:
            for name, array in encoder(table[encoder.column]).items():
                if name in ("codes", "terms"):
                    array, starts[name] = array + starts[name], starts[name] + encoder.entries
                parts[name].append(array)
        return {name: torch.from_numpy(np.hstack(arrays)) for name, arrays in parts.items()}

    @property
    def codes(self) -> int:
        return sum(encoder.entries for encoder in self.encoders if isinstance(encoder, Category))

    @property
    def terms(self) -> int:
        return sum(encoder.entries for encoder in self.encoders if isinstance(encoder, Terms))


def useless_columns(table: pd.DataFrame, kinds: Mapping[str, Kind], keep: Collection[str]) -> dict[str, str]:
    """The columns that say nothing about the target, each with the reason."""
    constant = {name: CONSTANT for name in kinds if kinds[name] != "image" and is_constant(table[name])}
    varying = [name for name in kinds if name not in constant]
    if not varying:
        return {}
    identifiers = {name: IDENTIFIER for name in varying if name not in keep and is_identifier(table[name], kinds[name])}
    if len(identifiers) == len(varying):  # all there is to learn from must be meant so, such as a list of surnames
        return constant
    return constant | identifiers


def encoders_for(values: pd.Series, kind: Kind, model: Backbone | None, random: np.random.Generator) -> list[Encoder]:
    if model is not None and kind == model.kind:
        return [Pretrained.fit(values, model, random)]
    match kind:
        case "number":
            return number_encoders(values)
        case "date":
            return date_encoders(values)
        case "time":
            return time_encoders(values)
        case "category":
            return [Category.fit(values)]
        case "text":
            return [Terms.fit(values)]
        case "image":
            return [Patches.fit(values, random)]
