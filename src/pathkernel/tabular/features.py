"""A table as the network's inputs."""

import difflib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import torch

from pathkernel.core.errors import PathKernelError
from pathkernel.tabular.columns import Category, Encoder, date_encoders, number_encoders
from pathkernel.tabular.images import Patches
from pathkernel.tabular.kinds import Kind, is_constant, is_identifier, kind_of, spelling
from pathkernel.tabular.pretrained import Backbone, Pretrained, backbone
from pathkernel.tabular.text import Terms

Inputs = dict[str, torch.Tensor]
"""Those of ``numbers``, ``ranks``, ``codes``, ``terms``, ``weights`` and ``vectors`` that the table has."""

IDENTIFIER, CONSTANT = "an identifier", "the same in every row"


@dataclass(frozen=True)
class Features:
    """``kinds`` holds the columns in use, and ``ignored`` the reason why each other one is not."""

    kinds: dict[str, Kind]
    ignored: dict[str, str]
    encoders: list[Encoder]

    @classmethod
    def fit(cls, table: pd.DataFrame, *, keep: Collection[str], encoder: str | None, seed: int) -> Self:
        require_columns(keep, table.columns)
        kinds = {name: kind_of(table[name]) for name in table.columns}
        constant = {name: CONSTANT for name in kinds if kinds[name] != "image" and is_constant(table[name])}
        varying = [name for name in kinds if name not in constant]
        identifiers = {
            name: IDENTIFIER for name in varying if name not in keep and is_identifier(table[name], kinds[name])
        }
        # Whatever is all there is to learn from must be meant as a feature, such as a list of surnames.
        ignored = {} if not varying else constant if len(identifiers) == len(varying) else constant | identifiers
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


def encoders_for(values: pd.Series, kind: Kind, model: Backbone | None, random: np.random.Generator) -> list[Encoder]:
    if model is not None and kind == model.kind:
        return [Pretrained.fit(values, model, random)]
    match kind:
        case "number":
            return number_encoders(values)
        case "date":
            return date_encoders(values)
        case "category":
            return [Category.fit(values)]
        case "text":
            return [Terms.fit(values)]
        case "image":
            return [Patches.fit(values, random)]


def require_columns(wanted: Iterable[str], present: Collection[str]) -> None:
    """
    >>> require_columns(["specis"], ["island", "Species"])
    Traceback (most recent call last):
    pathkernel.errors.PathKernelError: There is no column 'specis'. Did you mean 'Species'?
    """
    for name in wanted:
        if name not in present:
            names = {spelling(other): other for other in present}
            nearest = difflib.get_close_matches(spelling(name), names, n=1)
            listed = ", ".join(repr(other[:40]) for other in list(present)[:20]) + (", …" if len(present) > 20 else ".")
            hint = f"Did you mean {names[nearest[0]]!r}?" if nearest else f"The columns are {listed}"
            raise PathKernelError(f"There is no column {name!r}. {hint}")
