"""Each private name in pathkernel/transformers/private.py, against the library that it belongs to."""

from unittest.mock import Mock

import pytest
import torch

transformers = pytest.importorskip("transformers")

from pathkernel.transformers import private  # noqa: E402
from tests.stacks import tiny  # noqa: E402


def test_the_trainer_calls_the_methods_that_a_recording_wraps(tmp_path):
    settings = {"max_steps": 1, "eval_strategy": "steps", "save_strategy": "steps", "load_best_model_at_end": True}
    data = tiny.classified(4)
    settings |= {"eval_steps": 1, "save_steps": 1}
    trainer = tiny.trainer(transformers.Trainer, tmp_path, tiny.bert, data, settings, eval_dataset=data)
    names = [private.SAVE_CHECKPOINT, private.LOAD_BEST_MODEL]
    for name in names:
        setattr(trainer, name, Mock(wraps=getattr(trainer, name)))
    trainer.train()
    assert [getattr(trainer, name).call_count for name in names] == [1] * len(names)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_model_is_built_in_the_precision_and_with_the_attention_asked_for(attention):
    model = private.from_config(transformers.GPT2LMHeadModel, tiny.gpt2().config, torch.bfloat16, attention)
    assert (model.dtype, private.attention_of(model.config)) == (torch.bfloat16, attention)


@pytest.mark.parametrize("reentrant", [False, True])
def test_reentrant_checkpointing_is_seen(reentrant):
    model = tiny.gpt2()
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    assert private.checkpoints_reentrantly(model) == reentrant


def test_the_forward_inside_accelerates_mixed_precision_is_found(tmp_path):
    trainer = tiny.trainer(transformers.Trainer, tmp_path, tiny.gpt2, None, {"bf16": True})
    model, tokens = trainer.model.eval(), torch.tensor([[5, 6, 7]])
    assert private.forward_without_autocast(model) is None
    exact = model(tokens).logits
    trainer.accelerator.prepare_model(model)
    assert not torch.equal(model(tokens).logits, exact)
    assert torch.equal(private.forward_without_autocast(model)(tokens).logits, exact)


def test_a_filtered_and_shuffled_dataset_knows_where_its_rows_were():
    dataset = pytest.importorskip("datasets").Dataset.from_dict({"row": range(9)})
    assert private.rows_before_filtering(dataset) is None
    moved = dataset.filter(lambda example: example["row"] % 3).shuffle(seed=0)
    assert private.rows_before_filtering(moved) == list(moved["row"])
