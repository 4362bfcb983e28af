"""Joins the logs of the processes of one DistributedDataParallel job."""

from dataclasses import replace

from pathkernel.core.errors import ReplayError
from pathkernel.store.events import Backward, Forward, Step


def merge(steps: list[Step]) -> Step:
    """One step of all ranks, as if a single process had accumulated their gradients. Rank 0 keeps the buffers."""
    forwards = [[event for event in step if isinstance(event, Forward)] for step in steps]
    backwards = [[event for event in step if isinstance(event, Backward)] for step in steps]
    if len(set(map(len, backwards))) > 1:
        raise ReplayError("The processes took different numbers of backward passes. Give each as many batches.")
    merged: Step = []
    count = 0
    for event in steps[0]:
        if isinstance(event, Forward):
            continue
        if not isinstance(event, Backward):
            merged.append(event)
            continue
        for rank in reversed(range(len(steps))):
            backward = backwards[rank].pop(0)
            passes = [forwards[rank][number] for number in backward.forwards]
            merged += [replace(forward, keeps_buffers=False) for forward in passes] if rank else passes
            merged.append(_averaged(backward, count, len(steps)))
            count += len(backward.forwards)
    return merged


def _averaged(backward: Backward, first: int, ranks: int) -> Backward:
    """One rank's part of the mean gradient, with its forward passes numbered from ``first``."""
    numbers = list(range(first, first + len(backward.forwards)))
    return Backward(numbers, [weights / ranks for weights in backward.weights])
