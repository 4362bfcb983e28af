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
        if not isinstance(event, Forward | Backward):
            merged.append(event)
        for rank in reversed(range(len(steps))) if isinstance(event, Backward) else ():
            backward = backwards[rank].pop(0)
            merged += [replace(forwards[rank][number], keeps_buffers=rank == 0) for number in backward.forwards]
            numbers = list(range(count, count := count + len(backward.forwards)))
            merged.append(Backward(numbers, [weights / len(steps) for weights in backward.weights]))
    return merged
