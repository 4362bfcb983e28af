"""Where run.py still finds the audit."""

from pathkernel.audit.runs import audit_run
from pathkernel.replay.replica import Replica
from pathkernel.results.audit import Audit
from pathkernel.results.subject import Display, Subject


def audit(replica: Replica, budget: int) -> Audit:
    recording = replica.recording
    display = Display(getattr(recording, "render", None), getattr(recording, "classes", None))
    return audit_run(replica, Subject(recording, display, recording.steps), budget)
