"""The audit of a recorded run."""

import math
from collections.abc import Iterator

import numpy as np
from torch import nn

from pathkernel.audit.history import Visits
from pathkernel.audit.models import audit_models
from pathkernel.core.errors import PathKernelError
from pathkernel.core.progress import progress
from pathkernel.replay.replica import Replica
from pathkernel.results.audit import Audit
from pathkernel.results.subject import Subject
from pathkernel.store.manifest import FIRST_INTERVAL

POINTS = [0.35, 0.55, 0.75, 0.95]
"""Where the model is looked at, as shares of the run's cumulative loss."""
FEWEST_POINTS = 2


def audit_run(replica: Replica, subject: Subject, memory: int) -> Audit:
    recording = replica.recording
    if not recording.ids:
        raise PathKernelError("This run trained on no example. Call rec.loss, backward and step inside `with`.")
    recording.check_views()
    visits = Visits.of(recording)
    # About one pass over the data for each epoch keeps the audit well below the cost of training.
    epochs = math.ceil(len(visits.losses) / len(recording.ids))
    wanted = visits.steps_at(POINTS[-max(epochs, FEWEST_POINTS) :])
    # These steps usually have a checkpoint. Where it was thinned they are replayed, so the budget changes nothing.
    stored = np.array([*range(FIRST_INTERVAL, recording.steps, FIRST_INTERVAL), recording.steps])
    steps = np.unique(stored[abs(stored - wanted[:, None]).argmin(1)]).tolist()

    def models() -> Iterator[nn.Module]:
        for step in steps:
            replica.seek(step)
            replica.evaluate()
            yield replica.model
            advance()

    with progress("Auditing", len(steps)) as advance:
        return audit_models(subject, replica.loss, models(), memory=memory, visits=None if visits.mixed else visits)
