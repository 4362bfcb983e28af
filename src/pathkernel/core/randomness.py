"""The global random-number generators of torch, NumPy and Python."""

import random
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import string_at
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")
_TWISTER_BYTES = 625 * 4  # the words and the position
_PYTHON: Any = random._inst
_PYTHON_BYTES = id(_PYTHON) + object.__basicsize__, _TWISTER_BYTES
_numpy: dict[str, Any] = {}
_python: dict[str, Any] = {}


def capture(device: torch.device = CPU) -> dict[str, Any]:
    states = {"cpu": torch.get_rng_state().numpy().tobytes(), "python": _python_state(), "numpy": _numpy_state()}
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device).numpy().tobytes()
    return states


def _python_state() -> tuple[Any, ...]:
    """Asking takes longer than all else here, so the answer is kept while the generator's bytes stand still."""
    raw = string_at(*_PYTHON_BYTES), _PYTHON.gauss_next
    if raw != _python.get("raw"):
        version, words, spare = random.getstate()
        _python.update(raw=raw, state=(version, array("I", words).tobytes(), spare))
    return _python["state"]


def _numpy_state() -> tuple[Any, ...]:
    """Kept in the same way."""
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    raw = string_at(generator.ctypes.state_address, _TWISTER_BYTES) if type(generator) is np.random.MT19937 else None
    if raw is None or raw != _numpy.get("raw") or _numpy["state"][2]:  # a spare normal is used up without a draw
        _, keys, *position = np.random.get_state()
        _numpy.update(raw=raw, state=(keys.tobytes(), *position))  # type: ignore[attr-defined]
    return _numpy["state"]


def seed(device: torch.device = CPU) -> dict[str, Any]:
    """Puts the generators in a fixed state, and returns it."""
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)
    if device.type != "cpu":
        restore({device.type: torch.Generator(device).manual_seed(0).get_state().numpy().tobytes()}, device)
    return capture(device)


def drawn_from(before: dict[str, Any], device: torch.device = CPU) -> dict[str, Any]:
    """The earlier states of the generators that have been used since ``before`` was captured."""
    now = capture(device)
    return {name: state for name, state in before.items() if state != now[name]}


def restore(states: dict[str, Any], device: torch.device = CPU) -> None:
    for name, state in states.items():
        if name == "python":
            version, words, spare = state
            random.setstate((version, tuple(array("I", words)), spare))
        elif name == "numpy":
            _numpy.clear()
            keys, position, has_spare, spare = state
            np.random.set_state(("MT19937", np.frombuffer(keys, np.uint32), position, has_spare, spare))
        elif name == "cpu":
            torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
        elif name == device.type:
            torch.get_device_module(device).set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8), device)


@contextmanager
def undisturbed(device: torch.device = CPU) -> Iterator[None]:
    """Leaves the caller's generators as they were."""
    before = capture(device)
    try:
        yield
    finally:
        restore(before, device)
