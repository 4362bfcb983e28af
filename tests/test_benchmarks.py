"""The speed benchmark's runner and floors. Nothing here asserts how long anything takes."""

import io
from dataclasses import replace
from functools import partial
from importlib import import_module

import pytest
import torch
from torch import nn

from benchmarks.__main__ import GROUPS, parse, parts_of
from benchmarks.generated import generated
from benchmarks.networks import perceptron
from benchmarks.speed.floors import Passes, Work
from benchmarks.speed.machine import Machine
from benchmarks.speed.measure import Timing
from benchmarks.speed.report import report
from benchmarks.speed.runs import Ask
from benchmarks.speed.table import COLUMNS, Beside, Row
from benchmarks.speed.workloads import Peer, Stage, staged
from benchmarks.workloads import cross_entropy

ARITHMETIC_ONLY = Machine({torch.float32: 1.0}, {1: float("inf")})  # its seconds are FLOPs


def passes(model, *shape):
    return Passes.count(model, cross_entropy, (torch.randn(4, *shape), torch.zeros(4, dtype=torch.long)))


def test_a_perceptrons_flops_are_those_worked_by_hand():
    found = passes(perceptron(5, 7, 3), 5)
    assert found.forward == 2 * (5 * 7 + 7 * 3)
    assert found.backward == 2 * 5 * 7 + 4 * 7 * 3  # the inputs need no gradient
    assert (found.parameters, found.logits, found.coupled) == (6 * 7 + 8 * 3, 3, False)
    assert found.pair() == 2 * ((5 + 7) + (7 + 3))


def test_a_convolutions_flops_are_those_worked_by_hand():
    found = passes(nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Flatten()), 2, 6, 6)
    assert found.forward == found.backward == 2 * (4 * 4) * (2 * 3 * 3) * 3
    assert found.pair() == 2 * 18 * 3  # forming the gradient is the cheaper order
    assert found.coupled


def test_floors_are_those_worked_by_hand():
    work = Work(passes(perceptron(5, 7, 3), 5), examples=40, steps=20, batch=4)
    forward, backward, weights = 112, 154, 66
    replay = 4 * (forward + backward)
    assert work.retrain(ARITHMETIC_ONLY) == 20 * replay
    assert work.explain(ARITHMETIC_ONLY, 9) == 20 * (replay + 9 * (2 * forward + backward) + 2 * 9 * 4 * weights)
    held = weights - 5 * 7 + 7
    queries = 9 * (2 * forward + backward - 2 * (weights - held))
    assert replace(work, adaptive=False).explain(ARITHMETIC_ONLY, 9) == 20 * (replay + queries + 2 * 9 * 4 * held)
    assert work.effects(ARITHMETIC_ONLY, 9) == pytest.approx(20 * replay + 19 * 2 * 9 * 4 * backward)
    assert work.similar(ARITHMETIC_ONLY, 9) == 10 * 40 * (backward + 9 * 2 * (5 * 7 + 7 * 3))
    slow_memory = Machine({torch.float32: float("inf")}, {1: 8.0, 2000: 2.0, 3000: 1.0})
    assert work.explain(slow_memory, 9) == 20 * 2 * (4 * 9 * weights) / 2.0


@pytest.mark.parametrize(
    ("peer", "target", "ratio", "verdict"),
    [
        (False, 0.5, "0.25×", "≤ 0.5, met"),
        (False, 0.2, "0.25×", "≤ 0.2, **missed**"),
        (True, 2, "4× as fast", "≥ 2, met"),
        (True, 10, "4× as fast", "≥ 10, **missed**"),
    ],
)
def test_a_row_judges_its_target(peer, target, ratio, verdict):
    row = Row("case", "size", Timing(2.0, 3e6), 0.5, Beside("other", Timing(8.0, 5e6), target, peer))
    assert row.cells()[2:9] == ("2", "other, 8 s", ratio, verdict, "3 / 5", "0.5", "4")


def test_every_group_has_parts(tmp_path):
    options = parse([str(tmp_path), "--quick"])
    assert all(parts_of(group, options) for group in GROUPS)


def absent_peer(job, folder, clock):
    import_module("a_peer_that_is_not_installed")


def test_the_runner_reports_figures_and_survives_what_is_missing_or_broken(tmp_path):
    make = partial(generated, "tiny", partial(perceptron, 6, 4, 3), (6,), 16, epochs=2, batch=8)
    ask = Ask("explain", 3)
    parts = {
        "tiny": partial(staged, make, [Stage(None, 4, [ask], [Peer("peer", absent_peer, {ask: 2})])]),
        "no data": lambda options: (options.data / "absent.csv").read_text(),
        "broken": lambda options: 1 / 0,
    }
    options, out = parse([str(tmp_path), "--quick"]), io.StringIO()
    assert report({"group": parts}, options, [out]) == 1
    lines = [line for line in out.getvalue().partition("### group")[2].splitlines() if line.startswith("| ")]
    rows = [dict(zip(COLUMNS, map(str.strip, line.split("|")[1:-1]), strict=True)) for line in lines[1:]]
    plain, record, explained, compared, no_data, broken = rows
    assert plain["Size"] == "4 steps, 16 examples"
    assert record["Notes"].endswith("same weights")
    assert explained["Case"] == "tiny: `explain`, 3 queries"
    assert float(explained["Notes"].removeprefix("residual ")) < 1e-5
    assert explained["Beside"] == f"plain training, {plain['Seconds']} s"
    assert compared["Beside"].startswith("peer, not run")
    assert no_data["Notes"].startswith("not run")
    assert broken["Notes"] == "failed: division by zero"
