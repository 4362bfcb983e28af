"""The global random-number generators of torch, NumPy and Python."""

import json
import random
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from pathkernel.core.closures import referents

CPU = torch.device("cpu")
_numpy: Any = np.random  # its stubs lack get_bit_generator
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def capture(device: torch.device = CPU) -> dict[str, Any]:
    """The state of each generator, by name. States can be compared with ``==``."""
    states = {"cpu": torch.get_rng_state().numpy().tobytes(), "python": random.getstate(), "numpy": _numpy_state()}
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device).numpy().tobytes()
    return states


def seed(device: torch.device = CPU) -> dict[str, Any]:
    """Puts the generators in a fixed state, and returns it."""
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)
    if device.type != "cpu":
        seeded = torch.Generator(device).manual_seed(0)
        torch.get_device_module(device).set_rng_state(seeded.get_state(), device)
    return capture(device)


def drawn_from(before: dict[str, Any], device: torch.device = CPU) -> dict[str, Any]:
    """The earlier states of the generators that have been used since ``before`` was captured, ready to be stored."""
    now = capture(device)
    used = {name: state for name, state in before.items() if state != now[name]}
    if "python" in used:
        version, words, spare = used["python"]
        used["python"] = version, array("I", words).tobytes(), spare
    return used


def restore(states: dict[str, Any], device: torch.device = CPU) -> None:
    """Sets the generators that ``states`` names. Those of other devices are left out."""
    for name, state in states.items():
        if name == "python":
            version, words, spare = state
            random.setstate((version, tuple(array("I", words)), spare))
        elif name == "numpy":
            _restore_numpy(state)
        elif name == "cpu":
            torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
        elif name == device.type:
            torch.get_device_module(device).set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8), device)


@contextmanager
def undisturbed(device: torch.device = CPU) -> Iterator[None]:
    """Leaves the caller's generators as they were."""
    before = capture(device)
    bit_generator = _numpy.get_bit_generator()
    try:
        yield
    finally:
        _numpy.set_bit_generator(bit_generator)
        restore(before, device)


@contextmanager
def own_generators_kept(owner: Any) -> Iterator[None]:
    """Leaves the generators as they were that a dataset or a function holds itself, or refers to."""
    resets: list[Callable[[], Any]] = []
    for value in referents(owner, depth=4):
        kind = type(value)
        if issubclass(kind, torch.Generator | np.random.RandomState):
            resets.append(partial(value.set_state, value.get_state()))
        elif issubclass(kind, np.random.Generator):
            resets.append(partial(setattr, value.bit_generator, "state", value.bit_generator.state))
        elif kind is random.Random:
            resets.append(partial(value.setstate, value.getstate()))
    try:
        yield
    finally:
        for reset in resets:
            reset()


def _numpy_state() -> tuple[Any, ...] | str:
    """A tuple for the default generator, and JSON for any other."""
    state = _numpy.get_state(legacy=False)
    if state["bit_generator"] != "MT19937":
        return json.dumps(state, default=np.ndarray.tolist)
    return state["state"]["key"].tobytes(), state["state"]["pos"], state["has_gauss"], state["gauss"]


def _restore_numpy(stored: tuple[Any, ...] | str) -> None:
    state: Any
    if isinstance(stored, str):
        state = json.loads(stored)
        kind = state["bit_generator"]
    else:
        keys, position, has_spare, spare = stored
        kind = "MT19937"
        state = kind, np.frombuffer(keys, np.uint32), position, has_spare, spare
    if kind in _BIT_GENERATORS and not isinstance(_numpy.get_bit_generator(), getattr(np.random, kind)):
        _numpy.set_bit_generator(getattr(np.random, kind)(0))
    np.random.set_state(state)
