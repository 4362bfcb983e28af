"""Hugging Face models, from Python and from the command line."""

import copy
import io
import json
import shutil

import pandas as pd
import peft
import pytest
import transformers

import pathkernel as pk
import pathkernel.transformers as pkt
from pathkernel.cli.app import main
from tests.indexing.jobs import relative_error
from tests.stacks import tiny

NAMES = ["negative", "positive"]
LABELLED = [(text, NAMES[label]) for text, label in tiny.sentences(40)]
TEXTS = [*map(" ".join, tiny.FACTS), *(text for text, _ in tiny.sentences(20))]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)
CHATS = [
    [{"role": "user", "content": question}, {"role": "assistant", "content": answer}] for question, answer in tiny.FACTS
]


def fine_tuned(folder, build, data, epochs, **options):
    """A stock Trainer's output folder, with a checkpoint for each epoch."""
    settings = {"num_train_epochs": epochs, "save_strategy": "epoch", "save_only_model": True}
    settings |= {"learning_rate": 0.005, "lr_scheduler_type": "constant"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gc.collect", lambda *_: 0)
        trainer = tiny.trainer(transformers.Trainer, folder, build, data, settings, **options)
        trainer.train()
    return trainer.model.eval()


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    model = fine_tuned(folder / "out", tiny.bert, tiny.classified(40), 8)
    return folder, model, pkt.build_index(folder / "index", folder / "out", LABELLED)


@pytest.fixture(scope="module")
def writer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("writer")
    rows = [dict(tiny.PLAIN(text)) for text in TEXTS]
    model = fine_tuned(folder / "out", tiny.gpt2, rows, 4, data_collator=tiny.language_collator())
    model.save_pretrained(folder / "out")
    tiny.PLAIN.save_pretrained(folder / "out")
    return folder, model, pkt.build_index(folder / "index", folder / "out", TEXTS)


def test_a_trainers_folder_gives_its_checkpoints_and_the_last_is_the_model(classifier):
    _, model, index = classifier
    assert index.reason == "7 checkpoints and the final weights"
    queries = ["the film was great", ("a long awful story", "negative")]
    found = index.effects(queries)
    assert all(("great", "awful")[query] in LABELLED[id_][0] for query, id_ in enumerate(found.values.argmax(1)))
    for again in (pkt.load_index(index.path), pkt.load_index(index.path, model, tokenizer=tiny.MARKED)):
        assert relative_error(again.effects(queries).values, found.values) < 1e-3
    pd.testing.assert_frame_equal(index.top(queries), found.top())
    assert [index.answer(f"the film was {word}") for word in ("awful", "great")] == NAMES


def test_candidates_and_validation_examples_may_be_texts(classifier):
    index = classifier[2]
    table = pd.DataFrame(LABELLED, columns=["text", "label"])
    found = index.candidates(table[:6], table[20:].to_dict("records"))
    expected = index.valuation(LABELLED[20:], lambda model, batch: (-pkt.loss(model, batch)[0]).exp())
    assert relative_error(found.values, expected.values[:, :6]) < 5e-3


def test_a_classifiers_deciding_word_is_shaded_most(classifier, tmp_path):
    found, shares = classifier[2].effects(["the film was great", "the film was awful"]), []
    for query, word in enumerate(["great", "awful"]):
        parts = found.tokens(found.values[query].topk(4).indices)
        darkest = [tiny.MARKED(LABELLED[id_][0]).input_ids[each[query].argmax()] for id_, each in parts.items()]
        shares.append([tiny.MARKED.decode(token).strip() for token in darkest].count(word) / 4)
    assert max(shares) >= 0.75  # a model may learn one of the words, and take all other texts for the other class
    shaded, plain = (found.report(tmp_path / "page.html", top=2, tokens=each).read_text() for each in (True, False))
    assert shaded != plain
    assert type(pk.load_result(found.save(tmp_path / "saved"))) is pk.Effects


def test_facts_are_traced_to_their_sentences(writer):
    found = writer[2].similar(tiny.FACTS)
    assert found.values.argmax(1).tolist() == [0, 1, 2]
    assert found.tokens([1])[1][1].argmax() == len(tiny.PLAIN(TEXTS[1]).input_ids) - 1


def test_a_tokens_part_is_the_effect_of_training_on_that_token_alone(writer):
    index = writer[2]
    found, ids = index.effects(tiny.FACTS[:1]), tiny.PLAIN(TEXTS[5]).input_ids
    alone = [
        {"input_ids": ids, "labels": [id_ if place == kept else -100 for place, id_ in enumerate(ids)]}
        for kept in range(len(ids))
    ]
    expected = index.candidates(alone, tiny.FACTS[:1]).values
    assert relative_error(found.tokens([5])[5], expected) < 5e-3


def test_chats_are_indexed_and_asked(writer, tmp_path):
    tokenizer = copy.deepcopy(tiny.PLAIN)
    tokenizer.chat_template = TEMPLATE
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**writer[1].config.to_diff_dict() | {"n_positions": 64})
    )
    data = [CHATS[0], {"messages": CHATS[1]}, {"prompt": CHATS[2][:1], "completion": CHATS[2][1:]}, "the film", "a"]
    index = pkt.build_index(tmp_path, model, data, tokenizer=tokenizer, base=copy.deepcopy(model).apply(_halve))
    learned = [tokenizer.decode(labels[labels >= 0]) for labels in (index.example(id_)["labels"][0] for id_ in (1, 2))]
    assert learned == ["user: quin lives in\nassistant: lima\n", " perth\n"]
    assert index.similar(CHATS[2]).values.argmax() == 2
    assert index.effects(CHATS[0]).values[0, 4] == 0
    with pytest.raises(pk.PathKernelError, match="Pass it again"):
        pkt.load_index(tmp_path)


def _halve(module):
    for parameter in module.parameters(recurse=False):
        parameter.data /= 2


@pytest.mark.parametrize("task", ["CAUSAL_LM", "SEQ_CLS"])
def test_an_adapters_folder_needs_no_base(task, tmp_path):
    causal = task == "CAUSAL_LM"
    (tiny.llama() if causal else tiny.bert().bert).save_pretrained(tmp_path / "base")
    (tiny.PLAIN if causal else tiny.MARKED).save_pretrained(tmp_path / "base")
    kind = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForSequenceClassification
    base = kind.from_pretrained(str(tmp_path / "base"), **{} if causal else {"num_labels": 3})
    peft.get_peft_model(base, peft.LoraConfig(task_type=task, r=2, init_lora_weights=False)).save_pretrained(
        tmp_path / "lora"
    )
    data = TEXTS[:8] if causal else tiny.sentences(8)
    assert "from zero" in pkt.build_index(tmp_path / "index", tmp_path / "lora", data).reason
    assert pkt.load_index(tmp_path / "index").similar([data[5]]).values.argmax() == 5


def test_a_saved_model_alone_asks_for_its_base(classifier, writer, tmp_path):
    final = classifier[0] / "out" / "checkpoint-80"
    with pytest.raises(pk.PathKernelError, match="another architecture"):
        pkt.build_index(tmp_path / "alone", final, LABELLED[:8], base=writer[0] / "out")
    assert "give the base" in pkt.build_index(tmp_path / "alone", final, LABELLED[:8]).reason
    assert (
        "from the base"
        in pkt.build_index(tmp_path / "line", final, LABELLED[:8], base=final.with_name("checkpoint-10")).reason
    )


def test_a_recorded_trainers_index_takes_text(tmp_path):
    tiny.trainer(pkt.Trainer, tmp_path, tiny.bert, tiny.classified()).train()
    index = pkt.load(tmp_path).index()
    assert index.source == "run"
    assert index.similar([tiny.sentences(14)[6]]).values.argmax() == 6


BAD = {
    "Example 1 cannot be indexed. It has no label": [LABELLED[0], "the film"],
    "'good' is not a label": [("the film", "good")],
    "It has 'body'": [{"body": "the film"}],
    "has no example": [],
    "such as one split": {"train": LABELLED},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_examples_are_named(classifier, message, tmp_path):
    with pytest.raises(pk.PathKernelError, match=message):
        pkt.build_index(tmp_path, classifier[1], BAD[message], tokenizer=tiny.MARKED)


def test_a_model_that_moved_or_changed_is_refused(classifier, tmp_path):
    moved = shutil.copytree(classifier[0] / "out" / "checkpoint-80", tmp_path / "model")
    pkt.build_index(tmp_path / "index", moved, LABELLED[:4])
    with pytest.raises(pk.PathKernelError, match="weights are not those"):
        pkt.load_index(tmp_path / "index", classifier[0] / "out" / "checkpoint-20")
    with pytest.raises(pk.PathKernelError, match="tokenizer is not"):
        pkt.load_index(tmp_path / "index", tokenizer=tiny.PLAIN)
    moved.rename(tmp_path / "elsewhere")
    with pytest.raises(pk.PathKernelError, match="no longer at"):
        pkt.load_index(tmp_path / "index")
    assert pkt.load_index(tmp_path / "index", tmp_path / "elsewhere").ids == [0, 1, 2, 3]


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs a command, and gives its exit code and what it printed."""
    monkeypatch.setattr("gc.set_threshold", lambda *_: None)

    def run(*arguments, typed=""):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        with pytest.raises(SystemExit) as exit_:
            main(list(map(str, arguments)))
        return exit_.value.code, *capsys.readouterr()

    return run


def test_a_classifier_is_indexed_and_asked_on_the_command_line(classifier, command, tmp_path):
    table = pd.DataFrame([("", "negative"), *LABELLED], columns=["Text", "label"])
    table.assign(label=table.label.str.title()).to_csv(tmp_path / "train.csv", index=False, sep=";")
    code, out, err = command("index", classifier[0] / "out", tmp_path / "train.csv", "--out", tmp_path / "index")
    assert (code, "Indexed 40 examples" in out, "left out: 1" in out, " MB" in err) == (0, True, True, True)
    _, out, _ = command("ask", tmp_path / "index", "the film was great", "--json", "--report", tmp_path / "page.html")
    found, best = json.loads(out), int(classifier[2].effects("the film was great").values.argmax())
    assert found["answer"] == "positive"
    assert {key: found["examples"][0][key] for key in ("row", "text")} == {"row": best + 3, "text": LABELLED[best][0]}
    assert (tmp_path / "page.html").exists()
    code, out, err = command("ask", tmp_path / "index", typed="awful\n\ngreat => fine\ngreat => Negative\n")
    assert (code, out.count("most for and against"), "'fine' is not a label" in err) == (1, 2, True)


def test_a_language_model_is_indexed_and_asked_on_the_command_line(writer, command, tmp_path):
    (tmp_path / "train.txt").write_text("\r\n\r\n".join(TEXTS), encoding="utf-8-sig", newline="")
    assert command("index", writer[0] / "out", tmp_path / "train.txt", "--out", tmp_path / "lines")[0] == 0
    _, out, _ = command("ask", tmp_path / "lines", "--json", typed="vex lives in => perth\nquin lives in lima\n")
    assert [json.loads(line)["examples"][0]["line"] for line in out.splitlines()] == [5, 3]
    pd.DataFrame(tiny.FACTS, columns=["prompt", "completion"]).to_json(
        tmp_path / "train.jsonl", orient="records", lines=True
    )
    assert command("index", writer[0] / "out", tmp_path / "train.jsonl", "--out", tmp_path / "pairs")[0] == 0
    code, out, _ = command("ask", tmp_path / "pairs", "vex lives in")
    assert (code, "The model answers" in out) == (0, True)


FILES = {
    "which column holds the labels": "text,mood\nthe film,1\nactors,0\n",
    "The label 'fine' in row 3": "text,label\nthe film,positive\nactors,fine\n",
    "The label '2' in row 3": "text,label\nthe film,1\nactors,2\n",
    "need their labels": "text\nthe film\nactors\n",
    "no complete example": "text,label\nthe film,\n",
}


@pytest.mark.parametrize("message", FILES)
def test_bad_files_are_refused(classifier, command, message, tmp_path):
    (tmp_path / "train.csv").write_text(FILES[message])
    code, _, err = command("index", classifier[0] / "out", tmp_path / "train.csv", "--out", tmp_path / "index")
    assert (code, message in err, (tmp_path / "index").exists()) == (1, True, False)
