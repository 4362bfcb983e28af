"""Reads the model to index from a folder or the hub, with the checkpoints that a Trainer left beside it."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from pathkernel.core import randomness
from pathkernel.core.errors import PathKernelError
from pathkernel.core.memory import bytes_in
from pathkernel.indexing.checkpoints import evenly_before_the_end
from pathkernel.indexing.path import most_models
from pathkernel.transformers.metadata import RUN

_ADAPTER = "adapter_config.json"
_HEADS = (".classifier.weight", ".score.weight", ".out_proj.weight")
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")


@dataclass(frozen=True)
class SavedModel:
    """Where a model is: a folder, or a name on the hub. Only safetensors are read, and no code of the model's."""

    location: str
    dtype: str
    checkpoints: list[Path] = field(default_factory=list)  # earliest first

    @staticmethod
    def at(location: str | Path, device: torch.device, dtype: str | None = None) -> "SavedModel":
        """In a Trainer's output folder, the final model is the one saved there, or else the best or last checkpoint."""
        dtype = dtype or ("float32" if device.type == "cpu" else "auto")  # a CPU is slow in half precision
        folder = Path(location).expanduser()
        if not folder.is_dir():
            if folder.exists():
                raise PathKernelError(f"{folder} is a file. Give the folder that save_pretrained or a Trainer wrote.")
            return SavedModel(str(location), dtype)
        folder = folder.absolute()
        steps = {int(match[1]): each for each in folder.iterdir() if (match := _CHECKPOINT.fullmatch(each.name))}
        checkpoints = [steps[step] for step in sorted(steps) if _holds_a_model(steps[step])]
        if _holds_a_model(folder):
            return SavedModel(str(folder), dtype, _up_to_the_best(checkpoints))
        if checkpoints:
            *earlier, last = _up_to_the_best(checkpoints)
            return SavedModel(str(last), dtype, earlier)
        fix = "Use pathkernel.transformers.load(folder).index()." if (folder / RUN).is_dir() else "Save one there."
        raise PathKernelError(f"{folder} holds neither a saved model nor a checkpoint. {fix}")

    def model(self, *, download: bool = True) -> nn.Module:
        """The model with its head. All of its parameters are trainable, or those of its adapter."""
        with _reading(self.location):
            adapter = Path(self.location, _ADAPTER)
            if not adapter.is_file():
                return _pretrained(self.location, None, self.dtype, download)
            import peft  # only adapters need it

            settings = peft.PeftConfig.from_pretrained(self.location)
            if getattr(settings, "megatron_config", None):
                raise PathKernelError(f"{adapter} names code to import. Load the model yourself, and pass it.")
            head = {"SEQ_CLS": "SequenceClassification", "CAUSAL_LM": "CausalLM"}.get(settings.task_type or "")
            base = _pretrained(str(settings.base_model_name_or_path), head, self.dtype, download, self._head_settings())
            return peft.PeftModel.from_pretrained(base, self.location, config=settings, is_trainable=True).eval()

    def tokenizer_location(self, model: Any) -> str:
        """The one that was saved with the model, or else that of the model that it was made from."""
        folder = Path(self.location)
        places = [str(each) for each in (folder, folder.parent) if (each / "tokenizer_config.json").is_file()]
        if not folder.is_dir() or (folder / "tokenizer.json").is_file():
            places.append(self.location)
        places += [each.base_model_name_or_path for each in getattr(model, "peft_config", {}).values()]
        if not places:
            raise PathKernelError(f"{folder} has no tokenizer. Save it there with tokenizer.save_pretrained(folder).")
        return places[0]

    def earlier_states(self, model: nn.Module) -> list[dict[str, Tensor]]:
        """The trained weights of as many checkpoints as the index will use."""
        states = []
        for folder in evenly_before_the_end(self.checkpoints, most_models(model) - 1):
            twin = SavedModel(str(folder), self.dtype).model()
            trained = {name for name, each in twin.named_parameters() if each.requires_grad}
            kept = trained if hasattr(twin, "peft_config") else twin.state_dict().keys()
            states.append({name: each for name, each in twin.state_dict().items() if name in kept})
        return states

    def _head_settings(self) -> dict[str, Any]:
        """An adapter's folder does not say how many labels its head has, unless a configuration was saved with it."""
        folder = Path(self.location)
        if (folder / "config.json").is_file():
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            return {
                "id2label": config.id2label,
                "problem_type": config.problem_type,
                "pad_token_id": config.pad_token_id,
            }
        with safe_open(folder / "adapter_model.safetensors", "pt") as file:
            keys = file.keys()
            heads = [key for key in keys if key.endswith(_HEADS)]
            return {"num_labels": file.get_slice(heads[0]).get_shape()[0]} if heads else {}


def base_state(location: str | Path, model: Any, dtype: str) -> dict[str, Tensor]:
    """The pretrained weights in the architecture of ``model``, without those that the base lacks, such as a head."""
    options = {"dtype": dtype, "use_safetensors": True, "trust_remote_code": False, "ignore_mismatched_sizes": True}
    with _reading(str(location)):
        base, report = type(model).from_pretrained(location, config=model.config, output_loading_info=True, **options)
    new = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    state = {name: each for name, each in base.state_dict().items() if name not in new}
    if 2 * bytes_in(state.values()) < bytes_in(base.state_dict().values()):
        raise PathKernelError(f"The base {location} is of another architecture. Name the model that was fine-tuned.")
    return state


def freeze_unchanged(model: nn.Module, earlier: Any) -> None:
    """A saved model does not say which of its weights were frozen, but those have not moved."""
    earlier = earlier.state_dict() if isinstance(earlier, nn.Module) else earlier
    if not isinstance(earlier, dict):
        return
    parameters = {name: each for name, each in model.named_parameters() if each.requires_grad}
    still = [each for name, each in parameters.items() if name in earlier and each.equal(earlier[name].to(each))]
    if len(still) < len(parameters):
        for parameter in still:
            parameter.requires_grad_(False)


def read_tokenizer(location: str, *, download: bool) -> Any:
    with _reading(str(location)):
        return transformers.AutoTokenizer.from_pretrained(
            location, trust_remote_code=False, local_files_only=not download
        )


def _holds_a_model(folder: Path) -> bool:
    return any(folder.glob("*model*.safetensors")) or any(folder.glob("*model*.bin"))


def _up_to_the_best(checkpoints: list[Path]) -> list[Path]:
    """A Trainer that tracks a best checkpoint returns that one, so later ones are not on its path."""
    state = checkpoints[-1] / "trainer_state.json" if checkpoints else None
    if state is None or not state.is_file():
        return checkpoints
    with _reading(str(state)):
        best = Path(json.loads(state.read_text(encoding="utf-8")).get("best_model_checkpoint") or "").name
    names = [each.name for each in checkpoints]
    return checkpoints[: names.index(best) + 1] if best in names else checkpoints


def _pretrained(location: str, head: str | None, dtype: str, download: bool, settings: Any = None) -> nn.Module:
    options: dict[str, Any] = {"trust_remote_code": False, "local_files_only": not download}
    config = transformers.AutoConfig.from_pretrained(location, **options, **settings or {})
    names = config.architectures or [""]
    kind: Any = getattr(transformers, f"AutoModelFor{head}" if head else names[0], None)
    if not (head or (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel))):
        raise PathKernelError(f"{location} is not one of Transformers' own models. Load it yourself, and pass it.")
    # Another kind of attention can make Transformers download and run a kernel.
    options |= {"config": config, "dtype": dtype, "use_safetensors": True, "attn_implementation": "eager"}
    return kind.from_pretrained(location, **options).eval()


@contextmanager
def _reading(location: str) -> Iterator[None]:
    """Keeps Transformers' progress bars and reports out of the way, and turns its failures into one message."""
    logging = transformers.logging
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    try:
        with randomness.undisturbed():
            randomness.seed()  # a part that no file holds then gets the same weights each time
            yield
    except PathKernelError:
        raise
    except (OSError, ValueError, ImportError, RuntimeError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise PathKernelError(
            f"Cannot read {location!r}. Give a folder that save_pretrained or a Trainer wrote with safetensors "
            f"weights, or the name of a model on the hub. ({cause})"
        ) from error
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()
