"""Torch's global switches that decide how a step rounds. A replay sets them as they were in training."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.backends import cuda, cudnn, mkldnn

REPEATABLE = {"deterministic": "warn", "cudnn.deterministic": True, "cudnn.benchmark": False}
STRICTLY_REPEATABLE = REPEATABLE | {"deterministic": "strict"}  # fused attention is repeatable only with this


@dataclass(frozen=True)
class _Switch:
    read: Callable[[], Any]
    write: Callable[[Any], Any]


def _attribute(owner: Any, name: str) -> _Switch:
    return _Switch(partial(getattr, owner, name), partial(setattr, owner, name))


def _tf32_flag(owner: Any) -> _Switch:
    """Before torch 2.9, the precision was a flag."""
    return _Switch(
        lambda: "tf32" if owner.allow_tf32 else "none",
        lambda precision: setattr(owner, "allow_tf32", precision == "tf32"),
    )


def _determinism() -> str:
    if not torch.are_deterministic_algorithms_enabled():
        return "off"
    return "warn" if torch.is_deterministic_algorithms_warn_only_enabled() else "strict"


def _set_determinism(level: str) -> None:
    torch.use_deterministic_algorithms(level != "off", warn_only=level == "warn")


def _precisions() -> dict[str, _Switch]:
    if not hasattr(torch.backends, "fp32_precision"):
        return {"cuda.matmul": _tf32_flag(cuda.matmul), "cudnn.conv": _tf32_flag(cudnn)}
    owners = {"cuda.matmul": cuda.matmul}
    owners |= {f"cudnn.{kind}": getattr(cudnn, kind) for kind in ("conv", "rnn")}
    owners |= {f"mkldnn.{kind}": getattr(mkldnn, kind) for kind in ("matmul", "conv", "rnn")}
    return {name: _attribute(owner, "fp32_precision") for name, owner in owners.items()}


_SWITCHES = {
    "threads": _Switch(torch.get_num_threads, torch.set_num_threads),
    "deterministic": _Switch(_determinism, _set_determinism),
    "mkldnn.enabled": _attribute(mkldnn, "enabled"),
    "cudnn.enabled": _attribute(cudnn, "enabled"),
    "cudnn.benchmark": _attribute(cudnn, "benchmark"),
    "cudnn.deterministic": _attribute(cudnn, "deterministic"),
    "cuda.fp16_reduction": _attribute(cuda.matmul, "allow_fp16_reduced_precision_reduction"),
    "cuda.bf16_reduction": _attribute(cuda.matmul, "allow_bf16_reduced_precision_reduction"),
    "attention.flash": _Switch(cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    "attention.efficient": _Switch(cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    "attention.cudnn": _Switch(cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
    "attention.math": _Switch(cuda.math_sdp_enabled, cuda.enable_math_sdp),
    **_precisions(),
}


def current() -> dict[str, Any]:
    return {name: switch.read() for name, switch in _SWITCHES.items()}


@contextmanager
def set_to(settings: Mapping[str, Any]) -> Iterator[None]:
    """Writes only the switches that differ, and puts them back. Those that this torch lacks are left out."""
    earlier = {}
    try:
        for name, wanted in settings.items():
            if name in _SWITCHES and _SWITCHES[name].read() != wanted:
                earlier[name] = _SWITCHES[name].read()
                _SWITCHES[name].write(wanted)
        yield
    finally:
        for name, value in earlier.items():
            _SWITCHES[name].write(value)


@contextmanager
def outside_autocast(device: torch.device) -> Iterator[None]:
    """As if no autocast block were open.

    Torch keeps the casts of weights until the outermost block ends, even a disabled one, and even if the weights
    change. With none open, a block inside the model forgets them after each pass.
    """
    was_enabled = torch.is_autocast_enabled(device.type)
    depth = torch.autocast_increment_nesting() - 1
    for _ in range(depth + 1):
        torch.autocast_decrement_nesting()
    torch.set_autocast_enabled(device.type, False)
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.set_autocast_enabled(device.type, was_enabled)
        for _ in range(depth):
            torch.autocast_increment_nesting()
