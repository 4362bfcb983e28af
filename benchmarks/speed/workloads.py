"""What is asked of each workload's run, at which size, and beside which peers."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from benchmarks import generated, workloads
from benchmarks.data import cifar10n, cifar_images
from benchmarks.speed.floors import PATH_STEPS
from benchmarks.speed.measure import Case
from benchmarks.speed.runs import Ask, measured
from benchmarks.speed.table import Beside

explain, effects, similar = (partial(Ask, feature) for feature in ("explain", "effects", "similar"))
RETRAIN, AUDIT = Ask("retrain"), Ask("audit")


@dataclass(frozen=True)
class Peer:
    """`targets` says how many times as fast each Ask should be. With `one_query`, its time is multiplied up."""

    name: str
    timed: Callable
    targets: dict[Ask, float | None]
    one_query: bool = False

    def case(self, job, folder):
        return Case(partial(self.timed, job, folder), partial(self.timed, job.shortened(1), folder))

    def rows(self, found):
        for ask, target in self.targets.items():
            name, timing = self.name, found.timings[self.name]
            if self.one_query and timing.seconds and ask.queries > 1:
                name, timing = f"{name}, {ask.queries} × 1 query", replace(timing, seconds=ask.queries * timing.seconds)
            yield replace(found.answer(ask), beside=Beside(name, timing, target, peer=True))


def by_tracin(job, folder, clock):
    """It is handed the run's models at as many steps as `similar` uses."""
    from benchmarks.peers.tracin import tracin

    run = job.load(folder)
    count = min(PATH_STEPS, len(job.loader()) * job.epochs)  # one, for the warm-up
    models = [run.model(run.steps * (2 * stop + 1) // (2 * count)) for stop in range(count)]
    with clock:
        tracin(job, models, job.queries(64), job.output)


def by_magic(job, folder, clock):
    from benchmarks.peers.magic import magic

    magic(job, job.queries(1), clock)


TRACIN, MAGIC = partial(Peer, "TracInCP", by_tracin), partial(Peer, "MAGIC", by_magic, one_query=True)


@dataclass(frozen=True)
class Stage:
    """Questions for one length of a job: in steps, with None for the whole job, and 0 to leave the stage out."""

    steps: int | None
    quick: int
    asks: list[Ask]
    peers: list[Peer] = field(default_factory=list)


def staged(make, stages, options, *, record_target=None):
    """The first stage also gives the rows for training and recording."""
    whole = make()
    if isinstance(whole, workloads.Workload):
        whole = replace(whole, test=whole.queries(generated.QUERIES), device=options.device)
    for stage in stages:
        if (steps := stage.quick if options.quick else stage.steps) == 0:
            continue
        job, peers = whole.shortened(steps) if steps else whole, stage.peers if whole.device == "cpu" else []
        others = {peer.name: partial(peer.case, job) for peer in peers}
        found = measured(job, stage.asks, options.patience, others=others)
        yield from found.rows(record_target) if stage is stages[0] else found.answers()
        yield from (row for peer in peers for row in peer.rows(found))


def mlp(options):
    later = effects(1, 5, later=True)
    asks = [explain(1), explain(64), effects(1), later, effects(64), similar(1), similar(64), RETRAIN, AUDIT]
    peers = [TRACIN({explain(64): 2, similar(64): 2}), MAGIC({effects(1): None, later: 1.5, effects(64): 15})]
    stages = [Stage(None, 20, asks, peers), Stage(20, 0, [explain(1000), effects(1000), similar(1000)])]
    return {
        f"mlp, {name}": partial(staged, partial(workloads.mlp, name), stages, record_target=1.5)
        for name in workloads.OPTIMIZERS
    }


def cnn(options):
    first, many = explain(1, 2.5), explain(64, 4)
    stages = [
        Stage(None, 20, [first, many, similar(64), RETRAIN, AUDIT], [TRACIN({many: None, similar(64): 2})]),
        Stage(40, 4, [effects(1)]),
        Stage(8, 0, [explain(1000), effects(64)]),
    ]
    return {"cnn": partial(staged, workloads.cnn, stages, record_target=1.1)}


def gpt(options):
    stages = [
        Stage(None, 4, [explain(1, 2.5), explain(64, 4), RETRAIN]),
        Stage(12, 2, [effects(1), effects(8), similar(64)], [MAGIC({effects(1): None, effects(8): 4})]),
        Stage(2, 0, [effects(64)]),
        Stage(1, 0, [explain(1000)]),
    ]
    return {"gpt": partial(staged, partial(workloads.gpt, options.data), stages, record_target=1.1)}


def resnet(options):
    def make():
        train, test = cifar10n(options.data, "aggre_label", 5120), cifar_images(options.data, "test", 1000)
        return workloads.resnet(train, test, epochs=3)

    stages = [
        Stage(None, 4, [explain(1), RETRAIN, AUDIT]),
        Stage(8, 0, [effects(1), similar(64)]),
        Stage(4, 0, [explain(64)]),
        Stage(2, 0, [explain(1000), effects(64)]),
    ]
    return {"resnet": partial(staged, make, stages, record_target=1.1)}


def table(options):
    from benchmarks.tables import adult

    stages = [
        Stage(None, 20, [explain(1), explain(64), effects(1), similar(64), RETRAIN, AUDIT]),
        Stage(20, 0, [explain(1000), effects(64)]),
    ]
    return {"table": partial(staged, partial(adult, options.data), stages)}


def shapes(options):
    tiny = [Stage(None, 50, [explain(1), explain(64), effects(1), RETRAIN]), Stage(200, 0, [explain(1000)])]
    untuned = [Stage(None, 8, [explain(1), explain(64)]), Stage(16, 0, [effects(8), similar(64)])]
    plans = {generated.full_batch: tiny} | dict.fromkeys(
        [generated.wide, generated.recurrent, generated.signals], untuned
    )
    return {make.__name__: partial(staged, make, stages) for make, stages in plans.items()}
