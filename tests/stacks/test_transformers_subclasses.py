"""Other people's trainers, against unrecorded training and against the same training written out by hand."""

import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pytest
import torch
import torch.nn.functional as F

import pathkernel as pk

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

from pathkernel.core.models import copy_model  # noqa: E402
from pathkernel.transformers import load, record  # noqa: E402
from tests.stacks import tiny  # noqa: E402

COUNT, RATE, STEPS = 6, 0.05, 3
TEXTS, LABELS = zip(*tiny.sentences(COUNT), strict=True)
ANSWERS = ["oslo", "lima perth", "perth", "oslo oslo lima", "great", "awful film"]
CHATS = [
    [{"role": "user", "content": text[:14].strip()}, {"role": "assistant", "content": answer}]
    for text, answer in zip(TEXTS, ANSWERS, strict=True)
]
CLASS_WEIGHTS = torch.tensor([1.0, 3.0])
# One batch holds all examples, so that the order plays no part.
GENTLE = {"per_device_train_batch_size": COUNT, "max_steps": STEPS, "optim": "sgd", "learning_rate": RATE}
GENTLE |= {"lr_scheduler_type": "constant", "weight_decay": 0, "max_grad_norm": 0, "bf16": False}
USUAL = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "bf16": True, "logging_steps": 1}


def dataset(rows):
    return pytest.importorskip("datasets").Dataset.from_list(rows)


def log_probabilities(model, tokens):
    """Of each token after the first."""
    tokens = torch.tensor([tokens])
    return model(input_ids=tokens).logits[0, :-1].log_softmax(1).gather(1, tokens[0, 1:, None])[:, 0]


def chat_tokens(chat):
    return tiny.CHATTING.apply_chat_template(chat)["input_ids"]


@dataclass
class Loop:
    """A trainer, with what it trains on written out for one example at a time."""

    gentle: bool = True
    settings: dict = field(default_factory=dict)
    needs_trainer = True

    def arguments(self, folder, kind=transformers.TrainingArguments, **settings):
        return tiny.arguments(folder, kind, **(GENTLE if self.gentle else USUAL) | settings | self.settings)

    def dropout(self):
        return 0.0 if self.gentle else 0.1


class Supervised(Loop):
    query = (CHATS[1][0], {"role": "assistant", "content": "lima"})
    needs_trainer = False

    def build(self, folder, kind=None):
        trl = pytest.importorskip("trl")
        lora = peft.LoraConfig(r=2, lora_dropout=self.dropout(), target_modules=["q_proj", "v_proj", "down_proj"])
        arguments = self.arguments(folder, trl.SFTConfig, max_length=64, pad_to_multiple_of=8)
        data = dataset([{"messages": chat} for chat in CHATS])
        options = {"train_dataset": data, "processing_class": tiny.CHATTING, "peft_config": lora}
        return (kind or trl.SFTTrainer)(tiny.llama(**tiny.ROOMY), arguments, **options)

    def terms(self, model):
        losses = [-log_probabilities(model, chat_tokens(chat)) for chat in CHATS]
        return torch.stack([each.sum() for each in losses]) / sum(map(len, losses))

    def output(self, model):
        return log_probabilities(model, chat_tokens(list(self.query))[:-1])[-1]


class Subclassed(Supervised):
    needs_trainer = True

    def build(self, folder):
        class Tripling(pytest.importorskip("trl").SFTTrainer):
            def compute_loss(self, *args, **options):
                return 3 * super().compute_loss(*args, **options)

        return super().build(folder, Tripling)

    def terms(self, model):
        return 3 * super().terms(model)


class Preferring(Loop):
    query: Any = {"prompt": "zorb lives in", "chosen": " oslo", "rejected": " lima perth"}  # noqa: RUF012
    rows = tuple(
        {"prompt": text, "chosen": f" {ANSWERS[number]}", "rejected": f" {ANSWERS[number - 1]}"}
        for number, text in enumerate(TEXTS)
    )

    def build(self, folder):
        trl = pytest.importorskip("trl")
        model = tiny.llama(**tiny.ROOMY)
        self.reference = copy.deepcopy(model)
        options = {"train_dataset": dataset(list(self.rows)), "processing_class": tiny.CHATTING}
        if self.gentle:
            options["ref_model"] = copy.deepcopy(model)
        else:
            options["peft_config"] = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"])
        return trl.DPOTrainer(model, args=self.arguments(folder, trl.DPOConfig, pad_to_multiple_of=None), **options)

    def preference(self, model, row):
        ratios = []
        for answer in (row["chosen"], row["rejected"]):
            tokens = tiny.CHATTING(row["prompt"] + answer + "[SEP]")["input_ids"]
            start = len(tiny.CHATTING(row["prompt"])["input_ids"]) - 1
            ours, theirs = (log_probabilities(each, tokens)[start:].sum() for each in (model, self.reference))
            ratios.append(ours - theirs.detach())
        return F.logsigmoid(0.1 * (ratios[0] - ratios[1]))

    def terms(self, model):
        return -torch.stack([self.preference(model, row) for row in self.rows]) / COUNT

    def output(self, model):
        return self.preference(model, self.query)


class Translating(Loop):
    query = ("a great film", "oslo lima")
    needs_trainer = False
    rows = tuple(tiny.CHATTING(text, text_target=answer) for text, answer in zip(TEXTS, ANSWERS, strict=True))

    def build(self, folder):
        model = tiny.t5(dropout_rate=self.dropout(), feed_forward_proj="gelu")  # ReLU would spoil finite differences
        arguments = self.arguments(folder, transformers.Seq2SeqTrainingArguments, predict_with_generate=True)
        collator = transformers.DataCollatorForSeq2Seq(tiny.PLAIN, model)
        data = [dict(row) for row in self.rows]
        return transformers.Seq2SeqTrainer(model, arguments, collator, data, processing_class=tiny.PLAIN)

    def loss(self, model, row):
        return model(**{key: torch.tensor([value]) for key, value in row.items()}).loss * len(row["labels"])

    def terms(self, model):
        return torch.stack([self.loss(model, row) for row in self.rows]) / sum(len(row["labels"]) for row in self.rows)

    def output(self, model):
        return -self.loss(model, tiny.PLAIN(self.query[0], text_target=self.query[1]))


class WeightedTrainer(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = torch.nn.CrossEntropyLoss(weight=CLASS_WEIGHTS)(outputs.logits.view(-1, 2), labels.view(-1))
        return (loss, outputs) if return_outputs else loss


class Weighted(Loop):
    query = ("a great film", 1)
    kind = WeightedTrainer

    def build(self, folder):
        model = tiny.bert(hidden_dropout_prob=self.dropout(), attention_probs_dropout_prob=self.dropout())
        return self.kind(
            model, self.arguments(folder), train_dataset=tiny.classified(COUNT), processing_class=tiny.MARKED
        )

    def log_probability(self, model, text, label):
        return model(**tiny.MARKED(text, return_tensors="pt")).logits[0].log_softmax(0)[label]

    def terms(self, model):
        weights = CLASS_WEIGHTS[list(LABELS)]
        losses = -torch.stack([self.log_probability(model, *row) for row in zip(TEXTS, LABELS, strict=True)])
        return losses * weights / weights.sum()

    def output(self, model):
        return self.log_probability(model, *self.query)


def weighted_function(outputs, labels, num_items_in_batch=None):
    return F.cross_entropy(outputs.logits, labels, CLASS_WEIGHTS, reduction="sum") / (num_items_in_batch or 1)


class WithFunction(Weighted):
    kind = staticmethod(partial(transformers.Trainer, compute_loss_func=weighted_function))

    def terms(self, model):
        return super().terms(model) * CLASS_WEIGHTS[list(LABELS)].sum() / COUNT


class Embedding(Loop):
    query = ("a great film", "oslo")

    def build(self, folder):
        library = pytest.importorskip("sentence_transformers")
        encoder = tiny.bert(hidden_dropout_prob=self.dropout(), attention_probs_dropout_prob=self.dropout()).bert
        encoder.save_pretrained(folder / "encoder")
        tiny.MARKED.save_pretrained(folder / "encoder")
        model = library.SentenceTransformer(str(folder / "encoder"), device="cpu", local_files_only=True)
        arguments = self.arguments(folder, library.SentenceTransformerTrainingArguments)
        data, loss = self.task(library.sentence_transformer.losses, model)
        return library.SentenceTransformerTrainer(model, arguments, dataset(data), loss=loss)

    def task(self, losses, model):
        rows = [{"anchor": text, "positive": answer} for text, answer in zip(TEXTS, ANSWERS, strict=True)]
        return rows, losses.MultipleNegativesRankingLoss(model, scale=4)

    def embed(self, model, texts):
        encoder = model[0].auto_model
        states = [encoder(**tiny.MARKED(text, return_tensors="pt")).last_hidden_state for text in texts]
        return F.normalize(torch.cat([each.mean(1) for each in states]))

    def terms(self, model):
        scores = 4 * self.embed(model, TEXTS) @ self.embed(model, ANSWERS).T
        return -scores.log_softmax(1).diagonal() / COUNT

    def output(self, model):
        return self.embed(model, self.query).prod(0).sum()


class WithClassifier(Embedding):
    """The loss has weights of its own."""

    def task(self, losses, model):
        rows = [{"a": text, "b": answer, "label": y} for text, answer, y in zip(TEXTS, ANSWERS, LABELS, strict=True)]
        return rows, losses.SoftmaxLoss(model, 16, 2)


PADDING_FREE, PACKED = {"padding_free": True}, {"packing": True}
LOOPS = {
    "sft": Supervised,
    "padding-free sft": partial(Supervised, settings=PADDING_FREE),
    "packed sft": partial(Supervised, settings=PACKED),
    "subclassed padding-free sft": partial(Subclassed, settings=PADDING_FREE),
    "dpo": Preferring,
    "seq2seq": Translating,
    "class weights": Weighted,
    "compute_loss_func": WithFunction,
    "sentence transformers": Embedding,
}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def built(loop, folder):
    transformers.set_seed(1)
    return loop.build(folder)


def opened(loop, folder):
    """As a later process would: with a trainer that was never trained, or with none."""
    if loop.needs_trainer:
        with pytest.raises(pk.PathKernelError, match="trainer=trainer"):
            load(folder)
        return load(folder, trainer=built(loop, folder))
    return load(folder, tokenizer=tiny.CHATTING)


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def by_hand(loop, initial, factors):
    """The model after gradient descent, with each example's loss times its factor."""
    model = copy_model(initial)
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        (loop.terms(model) @ factors).backward()
        optimizer.step()
    return model


def row_of(run, id_):
    """A packed sequence is known by its tokens."""
    return [*map(chat_tokens, CHATS)].index(tiny.tokens_of(run.example(id_))) if isinstance(id_, str) else id_


@pytest.mark.parametrize("name", LOOPS)
def test_what_ifs_are_those_of_the_same_training_written_out(tmp_path, name):
    loop = LOOPS[name]()
    record(built(loop, tmp_path)).train()
    run = opened(loop, tmp_path)
    assert sorted(row_of(run, id_) for id_ in run.ids) == list(range(COUNT))
    initial, id_ = run.model(0), run.ids[2]
    chosen = torch.eye(COUNT)[row_of(run, id_)]
    without = by_hand(loop, initial, 1 - chosen)
    moved = float((weights(without) - weights(run.model())).norm())
    assert (weights(run.retrain(drop=[id_])) - weights(without)).norm() < 0.01 * moved

    why, effects = run.explain(loop.query), run.effects(loop.query, curvature="exact")
    torch.testing.assert_close(why.prediction[0], loop.output(run.model()).detach())
    more, less = (loop.output(by_hand(loop, initial, 1 + step * chosen)) for step in (0.1, -0.1))
    assert float(effects.values[0, 2]) == pytest.approx(float((more - less).detach()) / 0.2, rel=0.01)

    first = run.explain(loop.query, until=1).contributions[0, 2]
    trained = [parameter for parameter in initial.parameters() if parameter.requires_grad]
    step = torch.autograd.grad(loop.terms(initial) @ chosen, trained, materialize_grads=True)
    halfway = copy_model(initial)
    for middle, end in zip(halfway.parameters(), run.model(1).parameters(), strict=True):
        middle.data.lerp_(end, 0.5)
    trained = [parameter for parameter in halfway.parameters() if parameter.requires_grad]
    slope = torch.autograd.grad(loop.output(halfway), trained, materialize_grads=True)
    expected = -RATE * sum((one * other).sum() for one, other in zip(step, slope, strict=True))
    assert float(first) == pytest.approx(float(expected.detach()), rel=0.05)


@pytest.mark.filterwarnings("ignore:This seed's what-if cannot be forecast")  # of six examples, in bfloat16
@pytest.mark.parametrize("loop", [*LOOPS.values(), WithClassifier], ids=[*LOOPS, "a loss with weights"])
def test_usual_settings_train_as_unrecorded_and_answer_every_question(tmp_path, loop):
    """AdamW, clipping, accumulation, dropout and bfloat16. TRL adds activation checkpointing."""
    loop = loop(gentle=False)
    stock = built(loop, tmp_path)
    stock.train()
    ours = record(built(loop, tmp_path))
    ours.train()
    assert torch.equal(weights(ours.model), weights(stock.model))
    for mine, theirs in zip(ours.state.log_history[:-1], stock.state.log_history[:-1], strict=True):
        assert mine == pytest.approx(theirs)
    run = opened(loop, tmp_path)
    why = run.explain(loop.query)
    assert why.drift == 0
    assert why.relative_residual < 0.02
    assert why.report(tmp_path / "why.html").exists()
    assert run.effects(loop.query, curvature="gauss-newton").values.abs().min() > 0
    assert run.similar(loop.query).values.abs().min() > 0
    assert sorted(run.audit().index) == run.ids


@pytest.mark.parametrize("settings", [{}, PADDING_FREE, PACKED], ids=["padded", "padding-free", "packed"])
def test_a_chats_tokens_have_the_same_scores_however_it_was_batched(tmp_path, settings):
    loop = Supervised(settings=settings | {"max_steps": 1, "learning_rate": 1e-3})
    record(built(loop, tmp_path)).train()
    run = opened(loop, tmp_path)
    id_, model = run.ids[3], run.model(0)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def gradient(value):
        return torch.cat([each.flatten() for each in torch.autograd.grad(value, trained, retain_graph=True)])

    direction = gradient(loop.output(model)) * 1e-3 / sum(len(chat_tokens(chat)) - 1 for chat in CHATS)
    each = log_probabilities(model, chat_tokens(CHATS[row_of(run, id_)]))
    expected = torch.stack([direction @ gradient(value) for value in each])
    scores = run.explain(loop.query).tokens([id_])[id_][0]
    expected = F.pad(expected, (1, len(scores) - len(expected) - 1))
    torch.testing.assert_close(scores, expected, rtol=0, atol=0.01 * float(expected.abs().max()))


def test_a_chat_is_asked_in_any_of_trls_forms(tmp_path):
    loop = Supervised(settings={"max_steps": 1})
    record(built(loop, tmp_path)).train()
    run, (question, answer) = opened(loop, tmp_path), loop.query
    forms = [[question, answer], ([question], "lima"), {"messages": loop.query}]
    forms.append({"prompt": [question], "completion": [answer]})
    batch = run.encode(forms)
    assert batch["input_ids"].tolist() == [chat_tokens(list(loop.query))[:-1]] * 4
    assert batch["labels"].ne(-100).sum(1).tolist() == [1] * 4
    assert "forward" not in vars(run.model().get_base_model())  # TRL's patch would tie copies to this model
    with pytest.raises(pk.PathKernelError, match="must end with the answer"):
        run.explain([question])
    with pytest.raises(pk.PathKernelError, match="tokenizer=tokenizer"):
        load(tmp_path).explain(loop.query)


@pytest.mark.parametrize("settings", [{"max_length": 12}, {"max_length": None}], ids=["truncated", "whole"])
def test_ids_are_the_users_rows_although_trl_drops_and_shuffles_some(tmp_path, settings):
    trl = pytest.importorskip("trl")
    rows = [{"prompt": text, "completion": f" {answer}"} for text, answer in zip(TEXTS, ANSWERS, strict=True)]
    rows[1]["prompt"] += " film" * 12
    arguments = tiny.arguments(tmp_path, trl.SFTConfig, shuffle_dataset=True, **GENTLE | settings)
    options = {"train_dataset": dataset(rows), "processing_class": tiny.CHATTING}
    record(trl.SFTTrainer(tiny.llama(**tiny.ROOMY), arguments, **options)).train()
    run = load(tmp_path)
    assert run.ids == ([0, 2, 3, 4, 5] if settings["max_length"] else [0, 1, 2, 3, 4, 5])
    for id_ in run.ids:
        assert tiny.CHATTING.decode(tiny.tokens_of(run.example(id_))).startswith(rows[id_]["prompt"])


def test_a_preference_run_explains_an_answer_alone_and_shows_both(tmp_path):
    loop = Preferring(settings={"max_steps": 1})
    trainer = record(built(loop, tmp_path))
    trainer.train()
    run = load(tmp_path, trainer)
    why = run.explain(("zorb lives in", "oslo"))
    expected = log_probabilities(trainer.model, tiny.PLAIN("zorb lives in oslo")["input_ids"])[-1:]
    torch.testing.assert_close(why.prediction, expected.detach())
    page = why.report(tmp_path / "why.html").read_text()
    assert "Chosen:  lima perth[SEP]" in page
    assert "Rejected:  lima perth[SEP]" in page
    assert run.similar(loop.rows[4]).values[0, 4] == pytest.approx(1, abs=1e-3)


class Warming(WeightedTrainer):
    def compute_loss(self, model, inputs, **options):
        loss = super().compute_loss(model, inputs)
        self.seen.append(self.state.global_step)
        return loss * min(1, (self.state.global_step + 1) / self.state.max_steps)


def test_a_loss_may_follow_the_trainers_step_and_a_replay_leaves_the_trainer_alone(tmp_path):
    loop = Weighted(settings={"max_steps": 5})
    loop.kind = Warming
    trainer, fresh = record(built(loop, tmp_path)), built(loop, tmp_path)
    trainer.seen, fresh.seen = [], []
    trainer.train()
    run = load(tmp_path, trainer=fresh)
    why = run.explain(loop.query)
    assert why.drift == 0
    assert why.tokens([0])[0].abs().sum() > 0
    assert (trainer.seen, fresh.seen) == ([0, 1, 2, 3, 4], [])


def test_a_reduced_loss_with_class_weights_trains_as_compute_loss_does(tmp_path):
    def loss(model, batch):
        logits = model(batch["input_ids"], batch["attention_mask"]).logits
        return F.cross_entropy(logits, batch["labels"], CLASS_WEIGHTS), logits

    loop = Weighted(gentle=False)
    stock = built(loop, tmp_path)
    stock.loss_is_scaled_for_ga = False
    stock.train()
    loop.kind = transformers.Trainer
    ours = record(built(loop, tmp_path), loss=loss)
    ours.train()
    assert torch.equal(weights(ours.model), weights(stock.model))
    assert load(tmp_path, loss=loss).explain(loop.query).drift == 0


class Delegating(transformers.Trainer):
    def compute_loss(self, *args, **options):
        return super().compute_loss(*args, **options)


def test_token_scores_do_not_depend_on_how_the_loss_was_found_or_the_rows_were_joined(tmp_path):
    settings = {"optim": "sgd", "max_steps": 2}
    padded = {"data_collator": tiny.language_collator()}
    flattened = {"data_collator": transformers.DataCollatorWithFlattening(), "processing_class": tiny.PLAIN}
    scores = []
    for kind, options in [(transformers.Trainer, padded), (Delegating, padded), (transformers.Trainer, flattened)]:
        build = partial(tiny.llama, use_cache=False)
        trainer = tiny.trainer(kind, tmp_path / str(len(scores)), build, tiny.written(4), settings, **options)
        record(trainer).train()
        run = load(trainer.args.output_dir, trainer=trainer)
        scores.append(run.explain(tiny.FACTS[0]).tokens([1])[1][:, :4])
    torch.testing.assert_close(scores[1:], [scores[0]] * 2, rtol=1e-3, atol=1e-7)


def test_a_loss_that_is_no_sum_over_examples_is_refused_at_the_first_batch(tmp_path):
    class Ranking(Embedding):
        def task(self, losses, model):
            return [{"a": text, "b": "oslo", "score": len(text)} for text in TEXTS], losses.CoSENTLoss(model)

    with pytest.raises(pk.PathKernelError, match=r"SentenceTransformerTrainer's loss.*logsumexp"):
        record(built(Ranking(), tmp_path)).train()
    assert not (tmp_path / "_run" / "transformers.json").exists()


@pytest.mark.parametrize("tokenised", [False, True])
def test_a_reward_models_ids_are_the_users_rows(tmp_path, tokenised):
    """Of texts, TRL drops one that is too long. Tokenised rows it leaves as the user selected them."""
    trl = pytest.importorskip("trl")
    rows = [dict(row) for row in Preferring.rows]
    rows[1]["prompt"] += " film" * 30
    data = dataset(rows)
    if tokenised:
        data = data.map(lambda row: {f"{key}_ids": tiny.PLAIN(row[key])["input_ids"] for key in ("chosen", "rejected")})
        data = data.select([0, 3, 4])
    model = transformers.LlamaForSequenceClassification(tiny.llama(num_labels=1, **tiny.ROOMY).config)
    arguments = tiny.arguments(tmp_path, trl.RewardConfig, max_length=20, **GENTLE)
    trainer = record(trl.RewardTrainer(model, arguments, train_dataset=data, processing_class=tiny.CHATTING))
    trainer.train()
    run = load(tmp_path, trainer=trainer)
    assert run.ids == ([0, 1, 2] if tokenised else [0, 2, 3, 4, 5])
    assert run.similar(data[2]).top(1)["id"][0] == 2
