"""Recording, against the stock Trainer."""

import datetime
import json
from functools import partial
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from xxhash import xxh3_64_hexdigest

import pathkernel as pk

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

from pathkernel.core import randomness  # noqa: E402
from pathkernel.recorder import session  # noqa: E402
from pathkernel.store.folder import MANIFEST  # noqa: E402
from pathkernel.transformers import Trainer, load, record  # noqa: E402
from pathkernel.transformers.metadata import FILE, Metadata  # noqa: E402
from tests.stacks import tiny  # noqa: E402

CLASSIFIED, WRITTEN = tiny.classified(), tiny.written()
LANGUAGE = {"data_collator": tiny.language_collator()}
ACCUMULATED = {"gradient_accumulation_steps": 3, "max_grad_norm": 0.1, "warmup_steps": 1}
EVALUATED = {"eval_strategy": "steps", "eval_steps": 3, "eval_on_start": True}


def lora(build, task, *modules):
    return lambda: peft.get_peft_model(
        build(), peft.LoraConfig(task_type=task, r=2, lora_dropout=0.1, target_modules=list(modules))
    )


class Stream(torch.utils.data.IterableDataset):
    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1  # another order, and so other padding, in each epoch
        return iter(CLASSIFIED[self.passes :] + CLASSIFIED[: self.passes])


CASES = {
    "classification": (tiny.bert, CLASSIFIED, EVALUATED, {"eval_dataset": CLASSIFIED}),
    "accumulated classification": (tiny.bert, CLASSIFIED, ACCUMULATED, {}),
    "unclipped sgd": (tiny.bert, CLASSIFIED, {"max_grad_norm": 0, "optim": "sgd", "logging_steps": 1}, {}),
    "checkpointed, grouped by length": (
        tiny.bert,
        CLASSIFIED,
        {"activation_checkpointing": True, "train_sampling_strategy": "group_by_length"},
        {},
    ),
    "lora classification": (lora(tiny.bert, "SEQ_CLS", "query", "value"), CLASSIFIED, {}, {}),
    "gpt2": (tiny.gpt2, WRITTEN, ACCUMULATED | EVALUATED, LANGUAGE | {"eval_dataset": WRITTEN}),
    "checkpointed lora llama": (
        lora(tiny.llama, "CAUSAL_LM", "q_proj", "v_proj"),
        WRITTEN,
        ACCUMULATED | {"activation_checkpointing": True},
        LANGUAGE,
    ),
    "regression": (partial(tiny.bert, num_labels=1), tiny.classified(label=float), {}, {}),
    "several labels": (partial(tiny.bert, num_labels=3), tiny.classified(label=lambda n: [1.0, n, 1 - n]), {}, {}),
    "half-precision classifier": (lambda: tiny.bert().bfloat16(), CLASSIFIED, {}, {}),
    "bfloat16": (tiny.gpt2, WRITTEN, {"bf16": True}, LANGUAGE),
    "t5": (
        tiny.t5,
        [row | {"labels": row["input_ids"][::-1]} for row in WRITTEN],
        {},
        {"data_collator": transformers.DataCollatorForSeq2Seq(tiny.PLAIN)},
    ),
    "token classification": (
        partial(tiny.bert, "TokenClassification"),
        [row | {"labels": [id_ % 2 for id_ in row["input_ids"]]} for row in WRITTEN],
        {},
        {"data_collator": transformers.DataCollatorForTokenClassification(tiny.PLAIN)},
    ),
    "masked": (
        partial(tiny.bert, "MaskedLM"),
        WRITTEN,
        {},
        {
            "data_collator": transformers.DataCollatorForLanguageModeling(
                tiny.tokenizer(markers=False, mask_token="[SEP]"), mlm_probability=0.5
            )
        },
    ),
}
# Their losses are the same sums in another order.
ROUNDED_CASES = {
    "smoothed classification": (tiny.bert, CLASSIFIED, ACCUMULATED | {"label_smoothing_factor": 0.2}, {}),
    "smoothed gpt2": (tiny.gpt2, WRITTEN, ACCUMULATED | {"label_smoothing_factor": 0.2}, LANGUAGE),
}


def trained(kind, folder, build=tiny.bert, data=CLASSIFIED, settings=None, options=None, **more):
    trainer = tiny.trainer(kind, folder, build, data, settings, **options or {}, **more)
    trainer.train()
    return trainer


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


@pytest.mark.parametrize("name", CASES | ROUNDED_CASES)
def test_training_is_the_stock_trainers_and_its_parts_add_up(tmp_path, name):
    build, data, settings, options = (CASES | ROUNDED_CASES)[name]
    if name in ROUNDED_CASES:  # Adam would blow the rounding in a vanishing gradient up to a whole step
        settings = settings | {"optim": "sgd", "learning_rate": 0.5}
    ours, stock = (trained(kind, tmp_path, build, data, settings, options) for kind in (Trainer, transformers.Trainer))
    torch.testing.assert_close(weights(ours.model), weights(stock.model), rtol=0, atol=1e-6 * (name in ROUNDED_CASES))
    for mine, theirs in zip(ours.state.log_history, stock.state.log_history, strict=True):
        for key in {"loss", "eval_loss", "train_loss", "grad_norm"} & set(theirs):
            assert mine[key] == pytest.approx(theirs[key], rel=1e-5)
    assert ours.model.config.problem_type == stock.model.config.problem_type  # `pipeline` picks its function by it
    run = load(tmp_path)
    assert (run.ids, run.steps, run.complete) == (list(range(14)), stock.state.global_step, True)
    torch.testing.assert_close(weights(run.model()), weights(ours.model), rtol=0, atol=0)
    why = run.explain(ours.data_collator(data[:2]))
    assert why.relative_residual.max() < {"bfloat16": 0.01, "half-precision classifier": 0.1}.get(name, 1e-5)


def test_ids_are_rows_of_the_dataset_with_workers_too(tmp_path):
    trained(Trainer, tmp_path, settings={"dataloader_num_workers": 1, "num_train_epochs": 1})
    run = load(tmp_path)
    for id_, row in enumerate(CLASSIFIED):
        example = run.example(id_)
        assert example["input_ids"][example["attention_mask"].bool()].tolist() == row["input_ids"]


def test_a_streams_examples_are_known_again_under_other_padding(tmp_path):
    ours, stock = (
        trained(kind, tmp_path, data=Stream(), settings={"max_steps": 8}) for kind in (Trainer, transformers.Trainer)
    )
    assert torch.equal(weights(ours.model), weights(stock.model))
    assert len(load(tmp_path).ids) == 14


@pytest.mark.parametrize("build", [tiny.bert, partial(tiny.bert, "MaskedLM")])
def test_ids_follow_their_examples_through_a_collator_that_sorts(tmp_path, build):
    def collate(rows):
        rows.sort(key=lambda row: -len(row["input_ids"]))
        batch = tiny.MARKED.pad([{key: row[key] for key in ("input_ids", "attention_mask")} for row in rows])
        batch = {key: torch.tensor(value) for key, value in batch.items()}
        return batch | {
            "labels": torch.tensor([row["label"] for row in rows]) if build is tiny.bert else batch["input_ids"]
        }

    trained(Trainer, tmp_path, build, settings={"num_train_epochs": 1}, data_collator=collate)
    run = load(tmp_path)
    assert [tiny.tokens_of(run.example(id_)) for id_ in run.ids] == [row["input_ids"] for row in CLASSIFIED]


def test_an_optimizer_of_transformers_is_replayed(tmp_path):
    with pytest.warns(match="Adafactor"):
        trainer = trained(Trainer, tmp_path, settings={"optim": "adafactor"})
    assert torch.equal(weights(load(tmp_path).model(6)), weights(load(tmp_path, trainer=trainer).model(6)))
    assert torch.equal(weights(load(tmp_path).retrain(reweight={0: 1.0})), weights(trainer.model))


def test_a_run_opens_on_the_kind_of_device_that_trained_it_or_says_that_its_masks_need_one(tmp_path, monkeypatch):
    """The run of a CPU is made to say that a GPU drew its masks."""
    capture, environment = randomness.capture, session.environment
    with monkeypatch.context() as gpu:
        gpu.setattr(session, "environment", lambda device: environment(device) | {"device": "cuda"})
        gpu.setattr(randomness, "capture", lambda *device: capture(*device) | {"cuda": capture(*device)["cpu"]})
        trained(Trainer, tmp_path, settings={"max_steps": 2})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(pk.PathKernelError, match=r"masks, on a cuda device.*machine that has one\.$"):
        load(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(transformers.PreTrainedModel, "to", Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        load(tmp_path)
    transformers.PreTrainedModel.to.assert_called_once_with("cuda")


def test_the_metadata_of_the_first_release_is_read(tmp_path):
    content = {"model": None, "lora": None, "tokenizer": None, "task": "causal", "own_loss": True, "best_steps": []}
    (tmp_path / FILE).write_text(
        json.dumps({"xxh3": xxh3_64_hexdigest(json.dumps(content).encode()), "content": content})
    )
    assert Metadata.read(tmp_path).objective == "own"


class Crash(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 7:
            raise MemoryError


@pytest.mark.parametrize("build", [tiny.bert, lora(tiny.bert, "SEQ_CLS", "query")])
def test_a_resumed_run_explains_as_an_unbroken_one(tmp_path, build):
    settings = {"save_strategy": "steps", "save_steps": 5}
    trained(Trainer, tmp_path / "whole", build, settings=settings)
    with pytest.raises(MemoryError):
        trained(Trainer, tmp_path / "broken", build, settings=settings, callbacks=[Crash()])
    with pytest.warns(RuntimeWarning, match="first 7 steps"):
        load(tmp_path / "broken")
    tiny.trainer(Trainer, tmp_path / "broken", build, CLASSIFIED, settings).train(resume_from_checkpoint=True)
    whole, resumed = (load(tmp_path / name).explain("a great film") for name in ("whole", "broken"))
    torch.testing.assert_close(resumed.contributions, whole.contributions)


def test_the_best_model_is_the_one_explained_where_the_trainer_ends_with_it(tmp_path):
    scores = iter([1, 3, 2, 0, 0])
    settings = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    settings |= {"load_best_model_at_end": True, "metric_for_best_model": "score"}
    options = {"eval_dataset": CLASSIFIED, "compute_metrics": lambda _: {"score": next(scores)}}
    with pytest.raises(MemoryError):
        trained(Trainer, tmp_path, settings=settings, options=options, callbacks=[Crash()])
    with pytest.warns(RuntimeWarning, match="first 7 steps"):
        assert not load(tmp_path).complete
    trainer = tiny.trainer(Trainer, tmp_path, tiny.bert, CLASSIFIED, settings, **options)
    trainer.train(resume_from_checkpoint=True)
    run = load(tmp_path)
    assert run.steps == 4
    assert torch.equal(weights(run.model()), weights(trainer.model))
    assert load(tmp_path, steps=8).steps == 8


def weighted(model, batch):
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    return F.cross_entropy(logits, batch["labels"], torch.tensor([1.0, 3.0]), reduction="none")


class Overriding:
    loss_is_scaled_for_ga = False

    def compute_loss(self, model, inputs, **_):
        return weighted(model, inputs).mean()


def test_a_loss_of_ones_own_trains_as_its_mean_does(tmp_path):
    ours = trained(Trainer, tmp_path, settings=ACCUMULATED, loss=weighted)
    stock = trained(type("Stock", (Overriding, transformers.Trainer), {}), tmp_path, settings=ACCUMULATED)
    assert torch.equal(weights(ours.model), weights(stock.model))
    with pytest.raises(pk.PathKernelError, match="loss="):
        load(tmp_path)
    assert load(tmp_path, loss=weighted).explain(("a great film", "positive")).relative_residual < 1e-5


class Subclassed(transformers.BertForSequenceClassification):
    extra = 0.0

    def forward(self, input_ids, attention_mask, token_type_ids, labels=None):
        outputs = super().forward(input_ids, attention_mask, token_type_ids, labels=labels)
        if labels is not None:
            outputs.loss = outputs.loss + self.extra
        return outputs


class WithExtraTerm(Subclassed):
    extra = 0.001


def test_a_class_of_ones_own_is_passed_to_load(tmp_path):
    model = trained(Trainer, tmp_path, lambda: Subclassed(tiny.bert().config), settings={"bf16": True}).model
    with pytest.raises(pk.PathKernelError, match=r"load\(path, model\)"):
        load(tmp_path)
    fresh, used = (load(tmp_path, each).explain("a film") for each in (Subclassed(model.config), model))
    assert torch.equal(fresh.contributions, used.contributions)


def interleaving(rows):
    return tiny.language_collator()([row for row in rows for _ in range(2)])


@pytest.mark.parametrize(
    ("named", "changes"),
    [
        ("auto_find_batch_size", {"settings": {"auto_find_batch_size": True}}),
        ("neftune", {"settings": {"neftune_noise_alpha": 5}}),
        ("torch_compile", {"settings": {"torch_compile": True}}),
        (
            "use_reentrant",
            {
                "settings": {
                    "activation_checkpointing": True,
                    "activation_checkpointing_kwargs": {"use_reentrant": True},
                }
            },
        ),
        ("unknown which tokens are whose", {"build": tiny.llama, "data": WRITTEN, "data_collator": interleaving}),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(tmp_path, named, changes):
    with pytest.raises(pk.PathKernelError, match=named):
        trained(Trainer, tmp_path, **changes)
    assert not (tmp_path / "_run").exists()


def test_a_trainer_that_keeps_its_loss_from_compute_loss_is_refused_by_name(tmp_path):
    class Mine(Trainer):
        def training_step(self, model, inputs, *_):
            loss = model(input_ids=inputs["input_ids"], labels=inputs["labels"]).loss
            loss.backward()
            return loss.detach()

    with pytest.raises(pk.PathKernelError, match=r"Mine\.training_step"):
        trained(Mine, tmp_path)
    with pytest.raises(pk.PathKernelError, match="recorded already"):
        record(tiny.trainer(Trainer, tmp_path, tiny.bert, CLASSIFIED))


@pytest.mark.parametrize(("setting", "named"), [("deepspeed", "DeepSpeed"), ("fsdp", "FSDP")])
def test_sharding_is_refused_before_it_starts(tmp_path, setting, named):
    arguments = tiny.arguments(tmp_path)
    setattr(arguments, setting, True)
    with pytest.raises(pk.PathKernelError, match=named):
        Trainer(tiny.bert(), arguments)


def test_a_loop_that_fails_at_once_leaves_the_folder_free(tmp_path):
    class Editing(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            model.classifier.bias.grad.add_(1)

    with pytest.raises(pk.PathKernelError, match="edited by hand"):
        trained(Trainer, tmp_path, callbacks=[Editing()])
    trained(Trainer, tmp_path)
    before = (tmp_path / "_run" / MANIFEST).read_bytes(), (tmp_path / "_run" / FILE).read_bytes()
    with pytest.raises(pk.PathKernelError, match="resume_from_checkpoint"):
        trained(Trainer, tmp_path, tiny.gpt2, WRITTEN, options=LANGUAGE)
    assert before == ((tmp_path / "_run" / MANIFEST).read_bytes(), (tmp_path / "_run" / FILE).read_bytes())


def test_the_folder_cannot_name_code_to_run(tmp_path):
    trained(Trainer, tmp_path, lora(tiny.bert, "SEQ_CLS", "query"), settings={"max_steps": 1})
    metadata = Metadata.read(tmp_path / "_run")
    metadata.lora.update(megatron_config={"a": 1}, megatron_core="no_such_module")
    metadata.model.update(attention="no_such_kernel")
    metadata.model["config"].update(_attn_implementation_internal="no_such_kernel")
    metadata.write(tmp_path / "_run")
    assert load(tmp_path).model().config._attn_implementation == "sdpa"
    metadata.model.update({"class": "pipeline"})
    metadata.write(tmp_path / "_run")
    with pytest.raises(pk.PathKernelError, match="not one of Transformers' own"):
        load(tmp_path)
    stored = json.loads((tmp_path / "_run" / FILE).read_text())
    stored["content"]["task"] = "causal"
    (tmp_path / "_run" / FILE).write_text(json.dumps(stored))
    with pytest.raises(pk.PathKernelError, match=f"{FILE} was cut short or altered"):
        load(tmp_path)


def test_pushing_to_the_hub_leaves_the_training_data_behind(tmp_path, monkeypatch):
    from huggingface_hub.utils import filter_repo_objects

    hub = Mock()
    monkeypatch.setattr("transformers.trainer.hf_api", lambda: hub)
    monkeypatch.setattr(Trainer, "create_model_card", Mock())
    trained(Trainer, tmp_path, settings={"max_steps": 1}).push_to_hub()
    files = [file.relative_to(tmp_path).as_posix() for file in tmp_path.rglob("*.*")]
    sent = set(filter_repo_objects(files, ignore_patterns=hub.upload_folder.call_args.kwargs["ignore_patterns"]))
    assert "model.safetensors" in sent
    assert set(files) - sent >= {f"_run/{file.name}" for file in (tmp_path / "_run").iterdir()}
    with pytest.raises(pk.PathKernelError, match="push_to_hub would upload"):
        Trainer(tiny.bert(), tiny.arguments(tmp_path), run_dir=tmp_path / "run").push_to_hub()


class ClassWeighted(transformers.BertForSequenceClassification):
    def forward(self, input_ids, attention_mask, token_type_ids, labels=None):
        outputs = dict(super().forward(input_ids, attention_mask, token_type_ids))
        if labels is not None:
            outputs["loss"] = F.cross_entropy(outputs["logits"], labels, torch.tensor([1.0, 9.0]))
        return outputs


@pytest.mark.parametrize("kind", [ClassWeighted, WithExtraTerm])
def test_a_models_own_loss_is_followed_although_it_looks_usual_in_the_first_batch(tmp_path, kind):
    def build():
        return kind(tiny.bert().config)

    data, settings = sorted(CLASSIFIED, key=lambda row: row["label"]), {"train_sampling_strategy": "sequential"}
    ours, stock = (trained(each, tmp_path, build, data, settings) for each in (Trainer, transformers.Trainer))
    assert torch.equal(weights(ours.model), weights(stock.model))
    why = load(tmp_path, build()).explain(("a film", 1))
    logits = ours.model.eval()(**tiny.MARKED("a film", return_tensors="pt"))["logits"]
    torch.testing.assert_close(why.prediction, logits.detach().log_softmax(1)[:, 1])
    assert why.relative_residual < 1e-5


class WithMargin(transformers.BertForSequenceClassification):
    def forward(self, input_ids, attention_mask, token_type_ids, labels=None):
        logits = super().forward(input_ids, attention_mask, token_type_ids).logits
        if labels is None:
            return {"logits": logits}
        logits = logits - F.one_hot(labels, 2)
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


def test_logits_that_depend_on_the_labels_train_as_with_the_stock_trainer(tmp_path):
    def build():
        return WithMargin(tiny.bert().config)

    ours, stock = (
        trained(kind, tmp_path, build, settings={"max_steps": 2}) for kind in (Trainer, transformers.Trainer)
    )
    assert torch.equal(weights(ours.model), weights(stock.model))
    assert load(tmp_path, build()).explain("a film").relative_residual < 1e-5


def test_a_routers_small_term_is_refused_in_bfloat16_too(tmp_path):
    def build():
        sizes = tiny.llama().config.to_diff_dict() | {"num_local_experts": 2, "output_router_logits": True}
        return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes)).bfloat16()

    with pytest.raises(pk.PathKernelError, match="cannot be traced"):
        trained(Trainer, tmp_path, build, WRITTEN, options=LANGUAGE)


def test_a_stream_may_have_columns_that_the_model_never_sees(tmp_path):
    class Dated(Stream):
        def __iter__(self):
            return (row | {"seen": datetime.date(2020, 1, self.passes)} for row in super().__iter__())

    trained(Trainer, tmp_path, data=Dated(), settings={"max_steps": 5})
    assert len(load(tmp_path).ids) == 14


def test_a_model_that_was_changed_after_it_was_built_is_asked_for(tmp_path):
    def build():
        model = tiny.bert()
        model.dropout.p = 0.5
        return model

    trained(Trainer, tmp_path, build, settings={"max_steps": 1})
    with pytest.raises(pk.PathKernelError, match=r"load\(path, model\)"):
        load(tmp_path)
    assert load(tmp_path, build()).steps == 1


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"class": "DetrModel", "config": {"backbone": "/elsewhere", "use_timm_backbone": False}}, "Build it"),
        ({"class": "TimmWrapperModel", "config": {"architecture": "local-dir:/elsewhere"}}, "Build it"),
        ({"config": {"hidden_size": "wide"}}, "cannot be built"),
        ({"dtype": "load"}, "cannot be built"),
    ],
)
def test_a_model_that_would_be_fetched_or_is_nonsense_is_not_built(monkeypatch, changes, named):
    hub = Mock()
    monkeypatch.setattr("transformers.backbone_utils.hf_api", hub)
    metadata = Metadata.of(tiny.bert(), None, None, "head")
    metadata.model.update(changes)
    with pytest.raises(pk.PathKernelError, match=named):
        metadata.build()
    assert not hub.called


def test_a_setting_cannot_name_a_kernel_under_an_alias():
    metadata = Metadata.of(tiny.bert(), None, None, "head")
    metadata.model["config"].update(attribute_map={"alias": "_experts_implementation_internal"}, alias="deepgemm")
    assert metadata.build().config._experts_implementation != "deepgemm"
