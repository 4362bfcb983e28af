"""Runs both sides of each diff in docs/recipes.md, on the real libraries."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import pathkernel as pk
from tests.recorder import recipes
from tests.training import assert_adds_up, assert_same_state

PAGE = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text(encoding="utf-8")
DIFFS = {
    found[1]: diff.splitlines()
    for diff in re.findall(r"```diff\n(.*?)```", PAGE, re.DOTALL)
    if (found := re.search(r'pk\.record\("runs/(\w+)"', diff))
}
DRAW_NOISE = {"vae", "gan"}
WITH_LABELS = {"classifier", "timm", "graph", "accelerate", "recommender"}

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:Sparse invariant"
)


@pytest.fixture(autouse=True)
def own_folder_and_accelerator(tmp_path, monkeypatch):
    """Accelerate keeps its precision for the whole process."""

    def forget():
        if "accelerate" in sys.modules:
            sys.modules["accelerate"].state.AcceleratorState._reset_state(True)
            sys.modules["accelerate"].state.GradientState._reset_state()

    monkeypatch.chdir(tmp_path)
    forget()
    yield
    forget()


def start(name):
    torch.manual_seed(0)
    np.random.seed(0)
    return {"torch": torch, "F": F, "pk": pk, "device": "cpu", "epochs": 2} | getattr(recipes, name)()


def trained(name, without):
    names = start(name)
    exec("\n".join(line[1:] for line in DIFFS[name] if not line.startswith(without)), names)
    return names


@pytest.mark.parametrize("name", DIFFS)
def test_a_recipe_changes_five_lines_at_most_and_no_weight_and_answers(name):
    assert sum(line.startswith("+") for line in DIFFS[name]) <= 5
    start(name)  # imports may draw random numbers
    plain, names = trained(name, without="+"), trained(name, without="-")
    assert_same_state(names["model"], plain["model"])
    run = pk.load(f"runs/{name}", start(name)["model"], names["objective"], regularizer=names.get("generator_loss"))
    queries = names["queries"]

    assert_same_state(run.model(), plain["model"])
    why = run.explain(queries)
    assert (why.drift, why.contributions.shape) == (0, (2, len(run.ids)))
    assert_adds_up(why, 0.01 if name in ("gpt", "accelerate") else 1e-4)
    answers = [run.effects(queries, curvature="exact")]
    if name != "lstm":  # similarity needs the examples on the first axis
        answers.append(run.index().similar(queries) if name in DRAW_NOISE else run.similar(queries, steps=2))
    for answer in answers:
        assert answer.values.isfinite().all()
        assert answer.values.any()
    without = run.retrain(drop=run.ids[:1]).state_dict()
    assert any(not torch.equal(value, without[key]) for key, value in plain["model"].state_dict().items())
    if name in WITH_LABELS:
        assert sorted(run.audit().index) == run.ids
    if "model_ema" in names:
        average = names["model_ema"].module
        expected = -F.cross_entropy(average(queries[0]), queries[1], reduction="none")
        why = pk.load(f"runs/{name}", average, names["objective"]).explain(queries)
        torch.testing.assert_close(why.prediction, expected.detach())
        assert_adds_up(why, 1e-4)
