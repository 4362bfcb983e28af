import copy

import numpy as np
import pandas as pd
import pytest
import torch

from tests.training import Job, assert_same_state


@pytest.fixture(scope="module")
def explained(tmp_path_factory):
    torch.manual_seed(0)
    job = Job("cnn_batch_norm")
    run = job.record(tmp_path_factory.mktemp("run"))
    return job, run, run.explain(job.queries)


def test_top_lists_the_extremes_of_each_query(explained):
    _, run, why = explained
    top = why.top(2)
    for query, row in enumerate(why.contributions):
        ranked, listed = [run.ids[j] for j in row.argsort(descending=True)], top[top["query"] == query]
        assert listed[listed.direction == "for"].id.tolist() == ranked[:2]
        assert listed[listed.direction == "against"].id.tolist() == ranked[::-1][:2]
    assert (
        top.score == [why.to_frame().loc[id_, query] for id_, query in zip(top.id, top["query"], strict=True)]
    ).all()


def test_every_way_of_summing_gives_the_same_total(explained):
    job, run, why = explained
    total = why.contributions.sum(1)
    for table in (why.by_layer(), why.over_time(), why.by_group(job.data[1])):
        torch.testing.assert_close(torch.tensor(table.sum(axis=1).to_numpy()), total)
    torch.testing.assert_close(why.total_for + why.total_against, total)
    assert list(why.by_layer().columns) == ["0", "1", "4", "5", "8"]
    assert why.over_time().shape == (3, run.steps)


def test_groups_may_be_given_in_any_form(explained):
    _, run, why = explained
    names = ["odd" if id_ % 2 else "even" for id_ in run.ids]
    expected = why.by_group(names)
    torch.testing.assert_close(torch.tensor(expected["odd"].to_numpy()), why.contributions[:, 1::2].sum(1))
    for groups in (dict(enumerate(names)), names.__getitem__, pd.Series(names), [*names, "never trained on"]):
        pd.testing.assert_frame_equal(why.by_group(groups), expected)
    pd.testing.assert_frame_equal(why.by_group(pd.Series(names).rename_axis("id")[::-1]), expected)
    with pytest.raises(ValueError, match="index or by position"):
        why.by_group(pd.Series(names)[::-1])


def test_reprs_and_the_report_show_the_result(explained, tmp_path):
    why = explained[2]
    assert "3 predictions by 11 training examples" in repr(why)
    assert "<table" in why._repr_html_()
    page = why.report(tmp_path / "why.html", render=lambda example: f"<i>{float(example[0].sum()):.3f}").read_text()
    assert f"&lt;i&gt;{float(explained[0].data[0][why.top(1).id[0]].sum()):.3f}" in page


def test_asking_is_silent_and_leaves_the_caller_alone(explained, tmp_path, capfd):
    job, run, why = explained
    before = copy.deepcopy(job.trained)
    with torch.inference_mode(), torch.autocast("cpu"):
        again = run.explain(tuple(part.clone() for part in job.queries))
    torch.testing.assert_close(again.contributions, why.contributions)
    assert_same_state(job.trained, before)
    assert capfd.readouterr() == ("", "")


def test_a_result_too_large_for_the_budget_goes_to_disk(explained, monkeypatch):
    job, run, why = explained
    shapes, memmap = [], np.memmap
    monkeypatch.setattr(
        np, "memmap", lambda *given, **named: shapes.append(named.get("shape")) or memmap(*given, **named)
    )
    mapped = run.explain(job.queries, memory=100)
    assert (3, 11) in shapes
    pd.testing.assert_frame_equal(mapped.top(2), why.top(2))


def test_a_terminal_is_told_the_memory_beforehand(explained, monkeypatch, capsys):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    explained[1].explain(explained[0].queries)
    assert "needs about" in capsys.readouterr().err
