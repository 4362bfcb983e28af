"""Questions and answers as text."""

import html
import pickle
import re
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import pathkernel as pk

transformers = pytest.importorskip("transformers")

from pathkernel.transformers import Trainer, load  # noqa: E402
from tests.stacks import tiny  # noqa: E402

SENTENCES = tiny.sentences(24)
LANGUAGE = {"data_collator": tiny.language_collator()}
HOSTILE = "<b>é☃ great"


def recorded(folder, build, data, settings=None, **options):
    trainer = tiny.trainer(Trainer, folder, build, data, settings, **options)
    trainer.train()
    return trainer.model.eval(), load(trainer.run_dir)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    data = [*tiny.classified(24), {**tiny.MARKED(HOSTILE), "label": 1}]
    settings = {"num_train_epochs": 4, "per_device_train_batch_size": 13}
    return recorded(tmp_path_factory.mktemp("classifier"), tiny.bert, data, settings)


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    settings = {"num_train_epochs": 10, "per_device_train_batch_size": 7, "learning_rate": 0.02}
    folder = tmp_path_factory.mktemp("language")
    return recorded(folder, tiny.gpt2, tiny.written(), settings, data_collator=tiny.language_collator())


def page_text(path):
    body = re.sub(r"<(script|style).*?</\1>", "", path.read_text(), flags=re.DOTALL)
    return html.unescape(re.sub("<[^>]*>", "", body))


def log_probabilities(model, *texts):
    with torch.no_grad():
        return model(**tiny.MARKED(*texts, return_tensors="pt")).logits[0].log_softmax(0)


def test_a_classifier_explains_its_own_label_or_the_one_given(classifier):
    model, run = classifier
    short, long = "a great film", "the story was very awful"
    queries = [short, long, (short, "negative"), (long, 1), ((short, long), None), tiny.classified(1)[0]]
    one, other, pair, row = (
        log_probabilities(model, *each) for each in ([short], [long], [short, long], SENTENCES[0][:1])
    )
    expected = torch.stack([one.max(), other.max(), one[0], other[1], pair.max(), row[0]])
    torch.testing.assert_close(run.explain(queries).prediction, expected)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_tokens_score_is_what_hiding_it_takes_from_the_contribution(tmp_path, side):
    """After one small step of SGD, a contribution is a product of two gradients."""
    settings = {"max_steps": 1, "optim": "sgd", "learning_rate": 1e-4, "max_grad_norm": 0, "weight_decay": 0}
    tokenizer = tiny.tokenizer(markers=True, padding_side=side)
    _, run = recorded(tmp_path, lambda: tiny.bert().double(), tiny.classified(4), settings, processing_class=tokenizer)
    model, query = run.model(0), run.encode(("a great film", 1))

    def gradient(value):
        return torch.cat([each.flatten() for each in torch.autograd.grad(value.sum(), list(model.parameters()))])

    direction = gradient(-model(**query).loss) * -1e-4 / 4
    for id_, scores in run.explain(query).tokens(run.ids).items():
        example = run.example(id_)
        mask, label = example.pop("attention_mask"), example.pop("labels")
        derivative = model(**example, attention_mask=mask).logits.softmax(1).detach() - torch.eye(2)[label]
        masks = [mask, *(mask.index_fill(1, word, 0) for word in mask[0].nonzero()[1:-1])]
        whole, *hidden = (direction @ gradient(model(**example, attention_mask=m).logits * derivative) for m in masks)
        expected = F.pad(whole - torch.stack(hidden), (1, 1))
        torch.testing.assert_close(scores[0], expected, rtol=0, atol=0.01 * float(expected.abs().max()))


def test_a_long_text_is_hidden_a_span_at_a_time(classifier, monkeypatch):
    monkeypatch.setattr("pathkernel.transformers.occlusion.MOST_SPANS", 2)
    id_ = max(range(24), key=lambda id_: len(SENTENCES[id_][0].split()))
    scores = classifier[1].explain("a great film").tokens([id_])[id_][0, 1:-1]
    assert scores.unique_consecutive(return_counts=True)[1].tolist() == [4, 3]


def test_a_report_shows_highlighted_text_that_stays_text(classifier, tmp_path):
    why = classifier[1].explain(HOSTILE)
    marked, plain = why.report(tmp_path / "a.html", top=25), why.report(tmp_path / "b.html", top=25, tokens=False)
    for page in (marked, plain):
        assert all(f"[CLS]{text}[SEP]" in page_text(page) for text, _ in [*SENTENCES, (HOSTILE, 1)])
        assert "positive" in page_text(page)
        assert "<b>é" not in page.read_text()
        assert "[PAD]" not in page_text(page)
    assert "> great<" in marked.read_text()
    assert "> great<" not in plain.read_text()


def test_other_questions_take_and_show_text_too(classifier, tmp_path):
    run = classifier[1]
    similar = run.similar(SENTENCES[3])
    assert similar.values[0, 3] == pytest.approx(1, abs=1e-4)
    assert SENTENCES[3][0] in page_text(similar.report(tmp_path / "similar.html"))
    effects = run.effects(["a great film", "awful"], curvature="gauss-newton")
    assert "[CLS]awful[SEP]" in page_text(effects.report(tmp_path / "effects.html"))
    torch.testing.assert_close(
        run.valuation(["a great film", "awful"], retraining="same", curvature="gauss-newton").values[0],
        effects.values.mean(0),
    )
    assert SENTENCES[3][0] in run.audit().report(tmp_path / "audit.html").read_text()


def test_a_regression_explains_its_value(tmp_path):
    model, run = recorded(tmp_path, partial(tiny.bert, num_labels=1), tiny.classified(label=float))
    value = model(**tiny.MARKED("a film", return_tensors="pt")).logits.detach()[0]
    torch.testing.assert_close(run.explain("a film").prediction, value)
    torch.testing.assert_close(run.explain(("a film", 2)).prediction, -((value - 2) ** 2))


def test_a_prompt_is_given_and_only_its_answer_is_scored(language_model):
    model, run = language_model
    ids = torch.tensor(tiny.PLAIN("zorb lives in oslo")["input_ids"])
    each = model(ids[None]).logits[0, :-1].detach().log_softmax(1).gather(1, ids[1:, None])[:, 0]
    queries = ["zorb lives in oslo", ("zorb lives", " in oslo"), ("zorb lives in", "oslo"), ("zorb lives in ", "oslo")]
    expected = torch.stack([each.sum(), each[-2:].sum(), each[-1], each[-1]])
    torch.testing.assert_close(run.explain(queries).prediction, expected)


def test_an_answer_is_traced_to_the_sentence_and_the_token_that_taught_it(language_model, tmp_path):
    why = language_model[1].explain(tiny.FACTS)
    assert why.contributions.argmax(1).tolist() == [0, 1, 2]
    for fact, scores in why.tokens(range(3)).items():
        assert scores[fact].argmax() == 3
        torch.testing.assert_close(scores.sum(1), why.contributions[:, fact], rtol=1e-3, atol=1e-4)
    page = why.report(tmp_path / "why.html", queries=[0])
    assert "zorb lives in oslo" in page_text(page)
    assert "> oslo<" in page.read_text()


def test_effects_predict_retraining_on_a_gentle_run(tmp_path):
    settings = {"optim": "sgd", "learning_rate": 0.001, "max_grad_norm": 0}
    model, run = recorded(tmp_path, tiny.gpt2, tiny.written(), settings, data_collator=tiny.language_collator())
    query = run.encode(tiny.FACTS[1])
    with torch.no_grad():
        real = torch.stack([run.retrain(drop=[id_])(**query).loss - model(**query).loss for id_ in range(3)])
    torch.testing.assert_close(run.effects(tiny.FACTS[1]).values[0, :3], real, rtol=0, atol=0.05 * float(real.max()))


def test_token_scores_line_up_under_padding_on_the_left(tmp_path):
    def collate(rows, side):
        batch = tiny.language_collator(tiny.tokenizer(markers=False, padding_side=side))(rows)
        batch["labels"][range(len(rows)), batch["attention_mask"].argmax(1)] = -100  # nothing comes before these
        return batch

    scores = {}
    for side in ("left", "right"):  # rotary positions do not depend on the side
        options = {"data_collator": partial(collate, side=side), "processing_class": tiny.PLAIN}
        _, run = recorded(tmp_path / side, tiny.llama, tiny.written(), {"optim": "sgd"}, **options)
        scores[side] = run.explain(tiny.FACTS[0]).tokens([0, 5])
    torch.testing.assert_close(scores["left"], scores["right"], rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(
    ("which", "query", "named"),
    [
        ("classifier", [], "no query"),
        ("classifier", " ", "not a text"),
        ("classifier", None, "not a text"),
        ("classifier", [3], "not a text"),
        ("classifier", ("a film", "neutral"), "'negative', 'positive'"),
        ("classifier", "a film " * 30, "takes 24"),
        ("classifier", [{"text": "a film"}], "none of"),
        ("language_model", "film", "no token to predict"),
        ("language_model", ("a film", 1), "not a text"),
    ],
)
def test_a_bad_query_is_named(request, which, query, named):
    with pytest.raises(pk.PathKernelError, match=named):
        request.getfixturevalue(which)[1].explain(query)


def test_the_padding_in_a_row_is_not_scored(language_model):
    row, run = dict(tiny.PLAIN("zorb lives in oslo", padding="max_length", max_length=9)), language_model[1]
    torch.testing.assert_close(run.explain(row).prediction, run.explain("zorb lives in oslo").prediction)


def test_a_regression_with_several_values_asks_which_to_explain(tmp_path):
    build = partial(tiny.bert, num_labels=2, problem_type="regression")
    _, run = recorded(tmp_path, build, tiny.classified(4, lambda n: [1.0, n]), {"max_steps": 1})
    with pytest.raises(pk.PathKernelError, match="predicts 2 values"):
        run.explain("a film")


def test_a_text_that_was_cut_inside_a_character_keeps_all_its_scores(language_model):
    ids = torch.tensor([tiny.PLAIN("a ☃")["input_ids"][:-1]])
    shown = language_model[1]._text.highlighted({"input_ids": ids}, [1.0] * ids.numel())
    assert ("".join(shown.tokens), sum(shown.scores)) == ("a \ufffd", ids.numel())


def weighted(model, batch):
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    return F.cross_entropy(logits, batch["labels"], torch.tensor([1.0, 4.0]), reduction="none"), logits


def test_a_text_is_scored_by_its_log_probability_whatever_the_loss(tmp_path):
    trainer = tiny.trainer(Trainer, tmp_path, tiny.bert, tiny.classified(6), {"optim": "sgd"}, loss=weighted)
    trainer.train()
    run, query, row = load(tmp_path, loss=weighted), SENTENCES[1], tiny.classified(2)[1]
    expected = log_probabilities(trainer.model.eval(), query[0])[1:]
    by_text, by_row = run.explain(query), run.explain(row)
    torch.testing.assert_close(by_text.prediction, expected)
    torch.testing.assert_close(run.explain(run.encode(query)).prediction, expected)
    torch.testing.assert_close(by_row.prediction, 4 * expected)
    torch.testing.assert_close(4 * by_text.tokens([3])[3], by_row.tokens([3])[3], rtol=1e-3, atol=1e-7)
    for ask in (run.effects, run.valuation):
        torch.testing.assert_close(4 * ask(query).values, ask(row).values, rtol=1e-3, atol=1e-7)
    with pytest.raises(pk.PathKernelError, match="apart"):
        run.explain([query, row])


def test_under_label_smoothing_an_example_is_still_just_like_itself(tmp_path):
    _, run = recorded(tmp_path, tiny.gpt2, tiny.written(4), {"label_smoothing_factor": 0.5}, **LANGUAGE)
    for query in (" ".join(tiny.FACTS[1]), tiny.written(4)[1]):
        assert run.similar(query).values[0, 1] == pytest.approx(1, abs=1e-4)


def test_several_labels_are_scored_by_their_joint_probability(tmp_path):
    data = tiny.classified(4, label=lambda n: [1.0, n, 1 - n])
    model, run = recorded(tmp_path, partial(tiny.bert, num_labels=3), data, {"max_steps": 1})
    logits = model(**tiny.MARKED("a film", return_tensors="pt")).logits.detach()
    expected = F.logsigmoid(logits * torch.tensor([1, -1, 1])).sum(1)
    torch.testing.assert_close(run.explain(("a film", [0, 2])).prediction, expected)


def test_a_loader_of_texts_is_asked_as_its_list_is(classifier):
    run, queries = classifier[1], SENTENCES[:3]
    expected = run.explain(queries).contributions
    torch.testing.assert_close(run.explain(DataLoader(queries, batch_size=2)).contributions, expected)
    batches = DataLoader(queries, batch_size=2, collate_fn=run.encode)
    torch.testing.assert_close(run.explain(batches).contributions, expected, rtol=1e-3, atol=1e-5)
    assert run.encode(DataLoader(["a film", "a story"], batch_size=2))["labels"].shape == (2,)
    with pytest.raises(pk.PathKernelError, match="shuffles"):
        run.explain(DataLoader(queries, shuffle=True))


def test_an_explanation_outlives_its_run(classifier, tmp_path):
    run = classifier[1]
    why = run.explain("a great film")
    saved = why.save(tmp_path / "why.safetensors")
    for restored in (pickle.loads(pickle.dumps(why)), pk.load_result(saved)):
        assert restored.top(3).equals(why.top(3))
    assert "[CLS]a great film[SEP]" in page_text(pk.load_result(saved, source=run).report(tmp_path / "why.html"))


def test_a_query_has_no_float64_which_apples_gpu_lacks(tmp_path):
    _, run = recorded(tmp_path, partial(tiny.bert, num_labels=1), tiny.classified(4, float), {"max_steps": 1})
    row = {**tiny.MARKED("a film"), "label": np.float64(2)}
    assert [run.encode(query)["labels"].dtype for query in (("a film", np.float64(2)), row)] == [torch.float32] * 2
