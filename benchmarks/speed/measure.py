"""Times cases, each in a process of its own."""

import io
import multiprocessing
import pickle
import resource
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from typing import Any

import torch

REPEATS = 3
MEMORY_UNIT = 1 if sys.platform == "darwin" else 1024  # of ru_maxrss, in bytes

# A process's peak memory starts at that of the one that launched it, so commands get a small launcher.
LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""


@dataclass(frozen=True)
class Case:
    """`timed(clock)` does its work inside `with clock:`. `warm_up` is called in the same way, once, before it."""

    timed: Callable
    warm_up: Callable | None = None


@dataclass(frozen=True)
class Timing:
    seconds: float | None = None
    peak: float | None = None  # bytes
    value: Any = None  # what the case returned
    problem: str = ""  # why there are no seconds


class Clock:
    seconds = peak = None

    def __enter__(self):
        self._start = self._now()

    def __exit__(self, *_):
        self.seconds = self._now() - self._start
        self.peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * MEMORY_UNIT
        if torch.cuda.is_initialized():
            self.peak = torch.cuda.max_memory_allocated()

    def launch(self, *command):
        """Times a whole process instead."""
        launcher = [sys.executable, "-S", "-c", LAUNCHER, *map(str, command)]
        done = subprocess.run(launcher, capture_output=True, text=True)
        if done.returncode:
            last = done.stderr.strip().rpartition("\n")[2]
            raise (ModuleNotFoundError if "NotFoundError" in last else RuntimeError)(last)
        seconds, peak = map(float, done.stdout.split())
        self.seconds, self.peak = seconds, peak * MEMORY_UNIT

    @staticmethod
    def _now():
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()


def measure(cases, patience):
    """A Timing for each named case: the best of up to three turns, with the first turn's peak memory and value.

    The cases take turns in order. One that has used `patience` seconds gets no further turn.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "pandas", "pathkernel.run"])  # optimizers import the first
    timings, spent = {}, dict.fromkeys(cases, 0.0)
    with ExitStack() as stack:
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in cases}
        for turn in range(REPEATS):
            for name, worker in list(workers.items()):
                case = replace(cases[name], warm_up=None) if turn else cases[name]
                found = _attempt(worker, case)
                if turn and found.seconds:
                    found = replace(timings[name], seconds=min(found.seconds, timings[name].seconds))
                timings[name] = found
                spent[name] += found.seconds or 0
                if found.problem or spent[name] >= patience:
                    workers.pop(name).shutdown()
    return timings


def problem(error):
    """What a row says of an error. A missing library or data set is no failure."""
    missing = isinstance(error, ModuleNotFoundError | FileNotFoundError)
    if not missing:
        traceback.print_exception(error)
    return ("not run: " if missing else "failed: ") + (str(error) or type(error).__name__).splitlines()[0][:120]


def _attempt(worker, case):
    try:
        # Plain pickle, because that of multiprocessing would move tensors into shared memory.
        return pickle.loads(worker.submit(_run, pickle.dumps(case)).result())
    except Exception as error:
        return Timing(problem=problem(error))


def _run(pickled):
    case, clock = pickle.loads(pickled), Clock()
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):  # progress bars would break up the tables
        if case.warm_up:
            case.warm_up(Clock())
        value = case.timed(clock)
    return pickle.dumps(Timing(clock.seconds, clock.peak, value))
