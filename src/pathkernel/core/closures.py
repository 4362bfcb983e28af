"""What a function refers to beside its arguments: its closure, its globals, and the object that it is bound to."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

FUNCTIONS = (FunctionType, MethodType, partial)


def referents(value: Any, depth: int) -> list[Any]:
    """``value``, and what can be reached from it through up to ``depth`` functions and attributes."""
    found = {id(value): value}
    frontier = [value]
    for _ in range(depth):
        reached = {id(each): each for holder in frontier for each in _held_by(holder)}
        frontier = [each for key, each in reached.items() if key not in found]
        found |= reached
    return list(found.values())


def redirect(value: Any, copies: Mapping[int, Any], depth: int = 8) -> Any:
    """A function like ``value`` that refers to ``copies[id(x)]`` wherever that referred to x.

    It is ``value`` itself if there is nothing to change.
    """
    if id(value) in copies:
        return copies[id(value)]
    if not depth or not callable(value) or isinstance(value, type | nn.Module):
        return value

    def inner(held: Any) -> Any:
        return redirect(held, copies, depth - 1)

    if isinstance(value, FunctionType):
        return _redirect_function(value, copies, depth)
    held = _held_by(value)
    if all(inner(each) is each for each in held):
        return value
    if isinstance(value, MethodType):
        return MethodType(inner(value.__func__), inner(value.__self__))
    if isinstance(value, partial):
        keywords = {key: inner(each) for key, each in value.keywords.items()}
        twin = partial(inner(value.func), *map(inner, value.args), **keywords)
    else:
        twin = object.__new__(type(value))  # such wrappers often refuse to be copied
    vars(twin).update({key: inner(each) for key, each in vars(value).items()})
    return twin


def _redirect_function(function: FunctionType, copies: Mapping[int, Any], depth: int) -> FunctionType:
    cells = []
    for cell in function.__closure__ or ():
        held = _content(cell)
        moved = held if held is function else redirect(held, copies, depth - 1)
        cells.append(cell if moved is held else CellType(moved))
    moved_globals = {}
    for name, held in _globals_of(function).items():
        # Other functions are not entered from here: that would lead through whole libraries.
        moved = held if isinstance(held, FunctionType) else redirect(held, copies, 2)
        if moved is not held:
            moved_globals[name] = moved
    old_defaults = function.__defaults__ or ()
    defaults = tuple(redirect(held, copies, depth - 1) for held in old_defaults)
    pairs = [*zip(cells, function.__closure__ or (), strict=True), *zip(defaults, old_defaults, strict=True)]
    if not moved_globals and all(new is old for new, old in pairs):
        return function
    scope = function.__globals__ | moved_globals if moved_globals else function.__globals__
    twin = FunctionType(function.__code__, scope, function.__name__, defaults or None, tuple(cells) or None)
    twin.__kwdefaults__ = copy.copy(function.__kwdefaults__)
    vars(twin).update(vars(function))
    return twin


def _held_by(value: Any) -> list[Any]:
    if isinstance(value, FunctionType):
        cells = map(_content, value.__closure__ or ())
        return [*cells, *_globals_of(value).values(), *(value.__defaults__ or ())]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, type | ModuleType):
        return []
    return list(getattr(value, "__dict__", {}).values())


def _globals_of(function: FunctionType) -> dict[str, Any]:
    scope = function.__globals__
    return {name: scope[name] for name in function.__code__.co_names if name in scope}


def _content(cell: CellType) -> Any:
    with suppress(ValueError):  # a variable that has no value yet
        return cell.cell_contents
    return None
