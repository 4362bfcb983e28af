"""What a later process needs to build the model and read its tokens: plain data, kept beside the recorded steps."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from torch import nn
from xxhash import xxh3_64_hexdigest

from pathkernel.core import randomness
from pathkernel.core.errors import FormatError, PathKernelError
from pathkernel.store.codec import DTYPES
from pathkernel.transformers import private
from pathkernel.transformers.losses import base_of, is_stock

FILE = "transformers.json"
RUN = "_run"  # inside output_dir, of which push_to_hub uploads all that does not begin with an underscore
_OWN_ATTENTION = ("eager", "sdpa")  # other names can make Transformers download and run a kernel
PASS_MODEL = "Build it as it was built for training, and pass it: load(path, model)."


@dataclass(frozen=True)
class Metadata:
    model: dict[str, Any] | None  # None for a class that is not the library's own
    lora: dict[str, Any] | None
    tokenizer: str | None
    task: str | None
    objective: str  # the kind of loss that was recorded
    best_steps: Sequence[int] = ()  # at which the model was the best so far, with load_best_model_at_end
    target_markers: Sequence[Sequence[int]] | None = None  # the tokens before and after a decoder's text

    @staticmethod
    def of(model: Any, tokenizer: Any, task: str | None, objective: str) -> "Metadata":
        base, adapters = base_of(model), getattr(model, "peft_config", {})
        lora = adapters.get("default") if len(adapters) == 1 and base is not model else None
        described = settings = vocabulary = markers = None
        if is_stock(model) and (not adapters or type(lora).__name__ == "LoraConfig"):
            described = _described(base)
            settings = lora and lora.to_dict()
        if task and getattr(tokenizer, "backend_tokenizer", None):
            vocabulary = tokenizer.backend_tokenizer.to_str()
            markers = _target_markers(tokenizer) if task == "seq2seq" else None
        return Metadata(described, settings, vocabulary, task, objective, target_markers=markers)

    def write(self, folder: Path) -> None:
        content = json.loads(json.dumps(vars(self), default=sorted))  # PEFT keeps names in sets
        draft = folder / f"{FILE}.draft"
        draft.write_text(json.dumps({"xxh3": _digest(content), "content": content}), encoding="utf-8")
        draft.replace(folder / FILE)

    @staticmethod
    def read(folder: Path) -> "Metadata":
        path = folder / FILE
        if path.is_symlink() or not path.is_file():
            raise FormatError(
                f"{path} is missing, or is a link. Give the output_dir of a recorded Trainer, or its run_dir."
            )
        try:
            stored = json.loads(path.read_text(encoding="utf-8"))
            if stored["xxh3"] == _digest(stored["content"]):
                content = stored["content"]
                if "own_loss" in content:  # as the first release wrote it
                    content["objective"] = "own" if content.pop("own_loss") else "head"
                return Metadata(**content)
        except (ValueError, KeyError, TypeError):
            pass
        raise FormatError(f"{path} was cut short or altered. Restore it from a copy, or record again.")

    def build(self) -> nn.Module:
        """The architecture, with arbitrary weights. Only classes of Transformers and PEFT are ever built."""
        try:
            with randomness.undisturbed():
                model = _built(self.model)
                return model if self.lora is None else _with_lora(model, self.lora)
        except PathKernelError:
            raise
        except Exception as error:  # whatever a constructor makes of settings from another release, or a stranger
            raise PathKernelError(f"The model in {FILE} cannot be built ({error!r:.200}). {PASS_MODEL}") from error


def _built(described: dict[str, Any] | None) -> nn.Module:
    kind: Any = described and getattr(transformers, described["class"], None)
    if not (described and isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise PathKernelError(
            f"This run's model is not one of Transformers' own, with or without one LoRA adapter. {PASS_MODEL}"
        )
    config_class: Any = kind.config_class
    if config_class.sub_configs or config_class.model_type.startswith("timm"):
        raise PathKernelError(f"A {kind.__name__}'s settings can name other models to fetch. {PASS_MODEL}")
    config = config_class.from_dict(_without_kernels(described["config"]))
    attention = described["attention"] if described["attention"] in _OWN_ATTENTION else None
    return private.from_config(kind, config, DTYPES[described["dtype"]], attention)


def _described(model: Any) -> dict[str, Any]:
    return {
        "class": type(model).__name__,
        "config": json.loads(model.config.to_json_string(use_diff=False)),
        "dtype": str(model.dtype).removeprefix("torch."),
        "attention": private.attention_of(model.config),
    }


def _without_kernels(config: dict[str, Any]) -> dict[str, Any]:
    """Drops the settings that name code or files elsewhere, and those that would rename other settings."""
    foreign = ("implementation", "name_or_path", "auto_map", "attribute_map", "__", "pretrained", "trust_remote_code")
    kept = {}
    for key, value in config.items():
        if not any(word in key for word in foreign):
            kept[key] = _without_kernels(value) if isinstance(value, dict) else value
    return kept


def _target_markers(tokenizer: Any) -> list[list[int]]:
    """A translation model marks its targets with another language than its sources."""
    marked = tokenizer(text_target="a")["input_ids"]
    bare = tokenizer(text_target="a", add_special_tokens=False)["input_ids"]
    start = marked.index(bare[0]) if bare else 0
    return [marked[:start], marked[start + len(bare) :]]


def _with_lora(model: Any, settings: dict[str, Any]) -> nn.Module:
    import peft  # only runs that used it need it

    # The weights come from the run. With a megatron_config, PEFT would import the module that the settings name.
    plain: dict[str, Any] = {"init_lora_weights": True, "megatron_config": None, "base_model_name_or_path": None}
    return peft.get_peft_model(model, peft.LoraConfig(**settings | plain))


def _digest(content: Any) -> str:
    return xxh3_64_hexdigest(json.dumps(content).encode())
