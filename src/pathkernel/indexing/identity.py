"""How an index knows its model, its loss and its data."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64

from pathkernel.core.batches import Batch, is_column, leaves
from pathkernel.core.errors import PathKernelError
from pathkernel.core.models import FlatModel
from pathkernel.core.progress import progress
from pathkernel.indexing.corpus import Corpus, Labelled, spread
from pathkernel.indexing.evaluator import Evaluator
from pathkernel.indexing.files import IndexManifest
from pathkernel.indexing.path import ModelPath
from pathkernel.indexing.stored import StoredCorpus
from pathkernel.store.codec import raw

_CHECKED_BATCHES = 256  # on loading; a build reads all
# How far losses may differ by rounding. A GPU may round its products to half precision.
_FINE, _COARSE = 1e-3, 2e-2


def architecture(flat: FlatModel) -> dict[str, str]:
    return {name: f"{tuple(each.shape)} {each.dtype}" for name, each in flat.parameters.items()}


def weights_digest(models: Iterable[Mapping[str, Tensor]]) -> str:
    digest = xxh3_64()
    for weights in models:
        for name in sorted(weights):
            digest.update(name.encode())
            digest.update(_bytes_of(weights[name]))
    return digest.hexdigest()


def model_digest(flat: FlatModel) -> str:
    """Of the parameters and the buffers that are saved with them. The others are caches, or differ between devices."""
    saved = flat.model.state_dict().keys()
    buffers = {name: buffer for name, buffer in flat.buffers().items() if name in saved}
    return weights_digest([flat.parameters | buffers])


def check_model(manifest: IndexManifest, flat: FlatModel) -> None:
    given = architecture(flat)
    for name in manifest.architecture | given:
        if given.get(name) != manifest.architecture.get(name):
            raise PathKernelError(
                f"The model is not the one that was indexed: {name} is {given.get(name, 'absent')}, and was "
                f"{manifest.architecture.get(name, 'absent')}. Build it as it was built then."
            )
    if model_digest(flat) != manifest.model:
        raise PathKernelError(
            "The model's weights are not those that were indexed. Load the trained weights into it first. If it has "
            "been trained further, build a new index."
        )


def probe_losses(path: ModelPath, loss: Evaluator, probe: Labelled | None) -> list[float]:
    """With the weights halved, since all losses are near zero on examples that a model has learned."""
    if probe is None:
        return []
    ids, batch = probe
    path.take({})
    for chunk in loss.chunks(batch, len(ids)):
        loss.raw(chunk)  # a model may rewrite the weights that it uses, as an embedding with max_norm does
    path.take({name: path.final[name] / 2 for name in path.trained})
    try:
        values = [loss.values(chunk).detach() for chunk in loss.chunks(batch, len(ids))]
    finally:
        path.take({})
    return torch.cat(values).float().nan_to_num(0.0, 0.0, 0.0).tolist()


def check_loss(manifest: IndexManifest, path: ModelPath, loss: Evaluator, probe: Labelled | None) -> None:
    if not is_same_loss(manifest, probe_losses(path, loss, probe), path):
        raise PathKernelError(
            "The loss gives other values than the one that was indexed, or the model computes something else with the "
            "same weights. Give the same loss and model, or build a new index."
        )


def is_same_loss(manifest: IndexManifest, losses: list[float], path: ModelPath) -> bool:
    devices = {manifest.probe_device, path.device.type}
    if manifest.loss_samples and len(devices) > 1:  # another device draws other numbers
        return True
    if len(losses) != len(manifest.probe):
        return False
    is_precise = devices == {"cpu"} and all(each.element_size() >= 4 for each in path.trained.values())
    tolerance = _FINE if is_precise else _COARSE
    return math.dist(losses, manifest.probe) <= tolerance * math.hypot(*manifest.probe)


@dataclass(frozen=True)
class DataSurvey:
    digests: list[str]  # of each batch
    size: int  # bytes of all examples

    @property
    def digest(self) -> str:
        return xxh3_64("".join(self.digests).encode()).hexdigest()


def survey_data(corpus: Corpus) -> DataSurvey:
    """Reads all of the data once."""
    digests, size = [], 0
    with progress("Reading the data", len(corpus.groups)) as advance:
        for labelled in corpus.batches():
            digest, nbytes = batch_digest(labelled)
            digests.append(digest)
            size += nbytes
            advance()
    if batch_digest(corpus.read(0))[0] != digests[0]:
        # The data draws from a generator of its own, so it can be known only by its ids.
        digests = [batch_digest((list(group), None))[0] for group in corpus.groups]
    return DataSurvey(digests, size)


def check_data(stored: StoredCorpus, corpus: Corpus) -> None:
    """Compares batches from all over ``corpus`` with the ones that were indexed."""
    if corpus.ids != stored.ids or len(corpus.groups) != len(stored.digests):
        raise PathKernelError(
            f"The data is not what was indexed: it has {len(corpus.ids):,} examples in {len(corpus.groups):,} batches, "
            f"and had {len(stored.ids):,} in {len(stored.digests):,}. Give the same data, or build a new index."
        )
    digests = stored.digests
    numbers = spread(len(digests), _CHECKED_BATCHES)
    for number, labelled in zip(numbers, corpus.read_each(numbers), strict=True):
        by_ids = batch_digest((list(corpus.groups[number]), None))[0]
        if digests[number] not in (by_ids, batch_digest(labelled)[0]):
            raise PathKernelError(
                "The data has changed since it was indexed: its examples, their order, their preprocessing or the "
                "loader's collate_fn differ. Give the same data, or build a new index."
            )


def batch_digest(labelled: tuple[list, Batch]) -> tuple[str, int]:
    """The digest, which ignores the kinds of containers, and the size in bytes."""
    ids, batch = labelled
    digest, size = xxh3_64(repr(ids).encode()), 0
    for leaf in leaves(batch):
        content = _bytes_of(leaf)
        digest.update(content)
        size += len(content)
    return digest.hexdigest(), size


def _bytes_of(leaf: object) -> bytes | memoryview:
    if isinstance(leaf, Tensor):
        plain = leaf.int_repr() if leaf.is_quantized else leaf.detach().to_dense()
        return raw(plain.contiguous().view(-1).view(torch.uint8))
    if isinstance(leaf, np.ndarray):
        return repr(leaf.tolist()).encode() if leaf.dtype.hasobject else raw(leaf)
    if is_column(leaf) or isinstance(leaf, str | bytes | int | float):
        return repr(leaf).encode()
    return b""
