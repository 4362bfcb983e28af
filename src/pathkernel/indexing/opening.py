"""The two ways to get an index without a recording: building it, and loading it."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from torch import nn

from pathkernel.core.data import Data
from pathkernel.core.errors import PathKernelError
from pathkernel.core.losses import Loss
from pathkernel.core.memory import Size, memory_budget
from pathkernel.core.models import FlatModel, unwrap
from pathkernel.core.reductions import unreduced
from pathkernel.core.torch_private import is_loss
from pathkernel.indexing import identity
from pathkernel.indexing.building import Build, Recipe, Route, follow
from pathkernel.indexing.checkpoints import Checkpoint, base_weights, earlier_weights
from pathkernel.indexing.corpus import Corpus, as_corpus
from pathkernel.indexing.evaluator import Evaluator
from pathkernel.indexing.files import IndexFolder
from pathkernel.indexing.index import Index
from pathkernel.indexing.path import ModelPath, most_models, trained_names
from pathkernel.indexing.recorded import check_indexable, recipe_of_run, step_of
from pathkernel.indexing.recorded_corpus import RecordedCorpus
from pathkernel.indexing.stand_in import most_stand_ins, stand_in
from pathkernel.indexing.stored import StoredCorpus
from pathkernel.replay.checks import check_same_model
from pathkernel.report import Render
from pathkernel.results.subject import Display
from pathkernel.store.recording import Recording


def build_index(
    path: str | os.PathLike[str],
    model: nn.Module,
    loss: Loss,
    data: Data,
    *,
    checkpoints: Sequence[Checkpoint] = (),
    base: Checkpoint | None = None,
    keep_examples: bool | None = None,
    render: Render | None = None,
    classes: Sequence[str] | None = None,
    memory: Size | None = None,
) -> Index:
    """Indexes the training data of any trained model, so that questions about it take milliseconds.

    Gradients are averaged along the training path. That is made of the ``checkpoints``, or else of a stand-in: the
    line from ``base`` for a fine-tuned model, and a brief retraining for others. ``index.source`` says which it took.

    A build that was stopped goes on when it is called again, and a finished one is just opened. Processes that make the
    same call, as under torchrun, share the work. The index reveals the training data, so guard it as you do the data.

    Args:
        path: A new or empty folder.
        model: The trained model, which is left untouched. The parameters that require gradients count as trained.
        loss: ``loss(model, batch)`` gives one loss for each example, ``(B,)``, or for each token, ``(B, tokens)``.
            A loss that torch has reduced to its mean serves too.
        data: The training data: a DataLoader, a Dataset or a batch. Ids are positions in it, however a loader shuffles.
            The folder of a recorded run gives its examples, ids and checkpoints, even if it cannot be replayed here.
        checkpoints: Models from during the training, earliest first: modules, state dicts or their files. About one
            for each epoch is best.
        base: For a fine-tuned model without checkpoints, the weights that fine-tuning began from, in the same forms.
        keep_examples: Whether to copy the examples into the index, so that ``load_index`` needs no data. By default
            they are kept if they take at most 4 kB each.
        render: How reports show an example, which it is given as a batch of one.
        classes: The names of integer labels, for reports.
        memory: The budget to work in, such as ``"2GB"``. By default 8 GB, or half of what is free on a GPU.

    Returns:
        The index.

    Raises:
        PathKernelError: If the data is empty or does not suit the loss, a gradient is NaN, a checkpoint is of another
            architecture, the disk is too small, or the folder holds something else.

    Examples:
        >>> import tempfile, torch, pathkernel as pk
        >>> model, x, y = nn.Linear(3, 1), torch.randn(50, 3), torch.randn(50)
        >>> loss = lambda model, batch: (model(batch[0])[:, 0] - batch[1]) ** 2
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     pk.build_index(folder, model, loss, (x, y)).effects((x[:2], y[:2])).values.shape
        torch.Size([2, 50])
    """
    model, recording = _unwrapped(model), _recording(data, model)
    loss, folder = _per_example(loss, recording), _folder(path)
    trained = trained_names(model) if recording is None else recording.trained
    models = ModelPath(model, loss, trained, memory_budget(memory, FlatModel(model).device))
    losses = Evaluator(models, loss, "loss")
    with models.working():
        corpus = as_corpus(data, losses.count_if_whole) if recording is None else RecordedCorpus(recording)
        if recording is None or checkpoints or base is not None:
            recipe = _recipe(models, losses, corpus, checkpoints, base)
        else:
            recipe = recipe_of_run(recording, models, step_of(recording, models))
        build = Build(folder, models, losses, corpus, keep_examples=keep_examples)
        manifest = build.run(recipe, identity.model_digest(FlatModel(model)))
    if manifest.keeps_examples:
        corpus = StoredCorpus(folder, manifest)
    return Index(folder, manifest, models, losses, corpus, Display(render, classes))


def load_index(
    path: str | os.PathLike[str],
    model: nn.Module,
    loss: Loss,
    *,
    data: Data = None,
    render: Render | None = None,
    classes: Sequence[str] | None = None,
    memory: Size | None = None,
) -> Index:
    """Opens an index. Its vectors are mapped from the disk, and no code from the folder is executed.

    Args:
        path: The folder that ``build_index`` wrote.
        model: The model that was indexed, with its trained weights, on any device. It is left untouched.
        loss: The loss that was indexed.
        data: The training data. Reports, ``similar`` and ``audit`` need it if the index did not keep the examples.
        render: How reports show an example, which it is given as a batch of one.
        classes: The names of integer labels, for reports.
        memory: The budget to work in, such as ``"2GB"``. By default 8 GB, or half of what is free on a GPU.

    Returns:
        The index.

    Raises:
        PathKernelError: If the index is unfinished or damaged, or was built from another model, loss or data.

    Examples:
        >>> pk.load_index("shoes.index", model, loss).top(queries, 5)  # doctest: +SKIP
    """
    model, recording = _unwrapped(model), _recording(data, model)
    loss, folder = _per_example(loss, recording), _folder(path)
    manifest = folder.read_manifest()
    if not manifest.complete:
        raise PathKernelError(f"The index in {folder.path} is unfinished. Build it again: it goes on where it stopped.")
    flat = FlatModel(model)
    identity.check_model(manifest, flat)
    models = ModelPath(model, loss, manifest.trained, memory_budget(memory, flat.device))
    losses = Evaluator(models, loss, "loss")
    stored = StoredCorpus(folder, manifest)
    corpus: Corpus = stored
    with models.working():
        identity.check_loss(manifest, models, losses, stored.probe)
        if data is not None:
            given = as_corpus(
                data if recording is None else RecordedCorpus(recording), losses.count_if_whole, manifest.rows
            )
            identity.check_data(stored, given)
            corpus = stored if manifest.keeps_examples else given
        follow(folder, manifest, models)
    return Index(folder, manifest, models, losses, corpus, Display(render, classes))


def _unwrapped(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise PathKernelError(f"The model must be a torch.nn.Module, but got {type(model).__name__}.")
    return unwrap(model)


def _per_example(loss: Loss, recording: Recording | None) -> Loss:
    if not callable(loss) or (isinstance(loss, nn.Module) and is_loss(loss)):
        raise PathKernelError("The loss must be a function loss(model, batch), which gives one loss for each example.")
    return unreduced(loss, time_first=recording is not None and recording.manifest.time_first)


def _recording(data: Data, model: nn.Module) -> Recording | None:
    """The run, if ``data`` is its folder."""
    if not isinstance(data, str | os.PathLike):
        return None
    recording = Recording(Path(data).expanduser().absolute())
    check_same_model(recording.manifest.model, FlatModel(unwrap(model)))
    check_indexable(recording)
    return recording


def _folder(path: str | os.PathLike[str]) -> IndexFolder:
    return IndexFolder(Path(path).expanduser().absolute())


def _recipe(
    models: ModelPath, loss: Evaluator, corpus: Corpus, checkpoints: Sequence[Checkpoint], base: Checkpoint | None
) -> Recipe:
    start = None if base is None else base_weights(base, models)
    earlier = earlier_weights(checkpoints, models, most_models(models.model) - 1)
    if earlier:
        route = Route(
            "checkpoints", f"{len(earlier)} checkpoint{'s' * (len(earlier) > 1)} and the final weights", earlier
        )
        return Recipe(identity.weights_digest(earlier), len(earlier), lambda: route)
    digest = "" if start is None else f"base {identity.weights_digest([start])}"
    return Recipe(digest, most_stand_ins(models), partial(stand_in, models, loss, corpus, start))
