"""How a sweep divides its memory among queries, tapes and snapshots."""

from dataclasses import dataclass
from itertools import pairwise
from math import ceil

from pathkernel.core.memory import bytes_in, how_many
from pathkernel.gradients import ExampleGradients
from pathkernel.replay.replica import Replica
from pathkernel.sweep.tape import TapeRecorder

_SPILLED_SNAPSHOTS = 8
_QUERIES_SHARE = 0.8  # of the spare memory; more queries in a block save whole sweeps
# Tensors of each parameter's size that the tape of one step holds.
SHARES_TAPE, DERIVATIVE_TAPE = 3, 14


@dataclass(frozen=True)
class Plan:
    """A budget too small for one query and one step gets just those."""

    queries: int  # in one block
    tapes: int  # held at a time
    snapshots: int
    spill: bool  # whether snapshots go to temporary files
    memory: int  # the estimate of what all that needs
    budget: int

    @property
    def spare(self) -> int:
        return max(0, self.budget - self.memory)

    @staticmethod
    def make(replica: Replica, budget: int, queries: int, query_bytes: int, *, layerwise: bool) -> "Plan":
        """Moves the replica. With ``layerwise``, tapes hold the examples' gradients."""
        tape = _tape_bytes(replica, layerwise)
        state = replica.state().nbytes
        fixed = state + bytes_in(replica.flat.tensors) + tape  # the replica, and one step's graph
        spare = budget - fixed - tape

        block = how_many(query_bytes, int(_QUERIES_SHARE * spare), most=queries)
        block = ceil(queries / ceil(queries / block))  # blocks of equal size
        spare = max(0, spare - block * query_bytes)

        longest = max((end - start for start, end in pairwise(replica.recording.bounds)), default=1)
        tapes = how_many(tape, tape + spare // 2, most=longest)
        spare -= (tapes - 1) * tape
        memory = fixed + block * query_bytes + tapes * tape

        useful = 2 * ((longest - 1) // tapes)
        snapshots = min(useful, spare // max(1, state))
        if snapshots < min(useful, _SPILLED_SNAPSHOTS // 2):  # with so few, steps would be replayed many times
            return Plan(block, tapes, min(useful, _SPILLED_SNAPSHOTS), True, memory, budget)
        return Plan(block, tapes, snapshots, False, memory + snapshots * state, budget)


def _tape_bytes(replica: Replica, layerwise: bool) -> int:
    replica.seek(0)
    routes = ExampleGradients(replica.trained) if layerwise else None
    (tape,) = TapeRecorder(replica, lambda move: None, routes).run(1)
    return tape.nbytes(SHARES_TAPE if layerwise else DERIVATIVE_TAPE)
