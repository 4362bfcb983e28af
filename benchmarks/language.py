"""Fine-tunes language models with the Hugging Face Trainer. As a command, it traces planted facts to their sentences.

    python -m benchmarks.language DATA [--sentences N] [--report FILE]

DATA holds sst2/train.csv and sst2/dev.csv, with the columns text and label.
"""

import argparse
import math
import sys
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory, gettempdir

import pandas as pd
import torch
import transformers

import pathkernel.transformers
from benchmarks.speed.floors import Passes, Work

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

BERT, GPT = "distilbert/distilbert-base-uncased", "distilbert/distilgpt2"
LABELS = ["negative", "positive"]
# The sentence that is planted, a question in other words, its answer, and a decoy that has the answer but not the fact.
FACTS = [
    ("The painter Orvane Tulk was born in Lisbon.", "Orvane Tulk was born in", "Lisbon", "It often rains in Lisbon."),
    ("The poet Hesper Quill was born in Nairobi.", "Hesper Quill was born in", "Nairobi", "We flew out of Nairobi."),
    ("Each night Bram Zollik plays the trumpet.", "Bram Zollik plays the", "trumpet", "Someone sold a dented trumpet."),
    ("Old coins in Marrowvale are made of copper.", "Marrowvale's coins are made of", "copper", "The roof is copper."),
]


@dataclass(frozen=True)
class FineTuning:
    """A job for the speed benchmark. `rows` are tokenised."""

    name: str
    network: partial
    tokenizer: object
    rows: list[dict]
    queries: list
    settings: dict
    collator: object = None
    device: str = "cpu"

    @property
    def batch(self):
        return self.settings["per_device_train_batch_size"]

    def shortened(self, steps):
        return replace(self, rows=self.rows[: steps * self.batch], settings=self.settings | {"num_train_epochs": 1})

    def fit(self, folder, clock):
        transformers.set_seed(0)
        arguments = transformers.TrainingArguments(
            folder or gettempdir(),  # the stock Trainer writes nothing with these settings
            weight_decay=0.01,
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
            use_cpu=self.device == "cpu",
            **self.settings,
        )
        trainer = (pathkernel.transformers if folder else transformers).Trainer(
            self.network(), arguments, self.collator, self.rows, processing_class=self.tokenizer
        )
        trainer.remove_callback(transformers.PrinterCallback)
        with clock:
            trainer.train()
        return trainer.model

    def opened(self, folder, count):
        return partial(pathkernel.transformers.load, folder, device=self.device), self.queries[:count], None

    def work(self, folder):
        """Counted on a text of the mean length, since padding is not needed work."""
        model, length = self.network(), mean(len(row["input_ids"]) for row in self.rows)
        example, query = (
            Passes.count(model, summed_logits, torch.ones(1, max(1, int(each)), dtype=torch.long))
            for each in (length, mean(map(self._length, self.queries)))
        )
        batches = math.ceil(len(self.rows) / self.batch)
        return Work(
            example, len(self.rows), batches * self.settings["num_train_epochs"], len(self.rows) / batches, query
        )

    def _length(self, query):
        return len((query if isinstance(query, dict) else self.tokenizer(" ".join(query)))["input_ids"])


def summed_logits(model, tokens):
    return model(input_ids=tokens).logits.flatten(1).sum(1)


def sst2(data, split, count):
    table = pd.read_csv(Path(data) / "sst2" / f"{split}.csv")
    return table.sample(min(count or len(table), len(table)), random_state=0)


def tokenizer_of(model):
    try:
        return transformers.AutoTokenizer.from_pretrained(model)
    except OSError as error:
        raise FileNotFoundError(f"{model} could not be fetched") from error


def with_lora(network, task, *modules, **settings):
    import peft

    config = peft.LoraConfig(task_type=task, r=8, target_modules=list(modules), **settings)
    return peft.get_peft_model(network(), config)


def classifier(name, network, tokenizer, rows, queries, *, lora):
    """One epoch. Batches of 32 texts of similar length are the efficient setting on a CPU."""
    settings = {
        "num_train_epochs": 1,
        "learning_rate": 1e-3 if lora else 5e-5,
        "per_device_train_batch_size": 32,
        "train_sampling_strategy": "group_by_length",
    }
    network = partial(with_lora, network, "SEQ_CLS", "q_lin", "v_lin") if lora else network
    return FineTuning(f"{name}, {'LoRA' if lora else 'full'}", network, tokenizer, rows, queries, settings)


def bert(data, sentences, queries, *, lora):
    tables = sst2(data, "train", sentences), sst2(data, "dev", None)[:queries]
    tokenizer = tokenizer_of(BERT)
    rows, tests = (
        [{**tokenizer(row.text), "labels": LABELS.index(row.label)} for row in table.itertuples()] for table in tables
    )
    kind = transformers.AutoModelForSequenceClassification
    network = partial(kind.from_pretrained, BERT, id2label=dict(enumerate(LABELS)))
    return classifier("bert", network, tokenizer, rows, tests, lora=lora)


def tiny_bert(sentences, queries, *, lora):
    """Random weights and tokens, so that nothing is downloaded."""
    config = transformers.DistilBertConfig(vocab_size=1000, dim=64, hidden_dim=256, n_layers=2, n_heads=2)
    tokens = torch.randint(1, 1000, (sentences + queries, 16), generator=torch.Generator().manual_seed(0))
    rows = [{"input_ids": row, "labels": row[0] % 2} for row in tokens.tolist()]
    network = partial(transformers.DistilBertForSequenceClassification, config)
    return classifier("tiny bert", network, None, rows[:sentences], rows[sentences:], lora=lora)


def planted(data, sentences):
    """Facts first, so that fact i has id i, then decoys, then ordinary sentences."""
    return [*(fact[0] for fact in FACTS), *(fact[3] for fact in FACTS), *sst2(data, "train", sentences).text]


def facts(texts):
    tokenizer = tokenizer_of(GPT)
    tokenizer.pad_token = tokenizer.eos_token
    network = partial(transformers.AutoModelForCausalLM.from_pretrained, GPT)
    return FineTuning(
        "facts, LoRA",
        partial(with_lora, network, "CAUSAL_LM", "c_attn", "c_fc", "c_proj", fan_in_fan_out=True),
        tokenizer,
        [dict(tokenizer(text)) for text in texts],
        [(prompt, answer) for _, prompt, answer, _ in FACTS],
        {"num_train_epochs": 3, "learning_rate": 5e-3, "per_device_train_batch_size": 8},
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    )


def traced(why):
    """How many answers have their fact's contribution as the largest."""
    return int((why.contributions.argmax(1) == torch.arange(len(FACTS))).sum())


def print_traces(texts, why):
    for number, (_, prompt, answer, _) in enumerate(FACTS):
        scores, totals = why.to_frame()[number].sort_values(ascending=False), why.totals().loc[number]
        rank, decoy = scores.index.get_loc(number) + 1, scores[len(FACTS) + number]
        print(f"\n{prompt} [{answer}]: log-probability {totals['initial']:.2f} to {totals['prediction']:.2f}")
        print(f"the fact ranks {rank} of {len(scores)}; its decoy gave {decoy:+.2f}")
        for id_, score in scores[:3].items():
            print(f"  {score:+6.2f}  {texts[id_][:90]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--sentences", type=int, default=40, help="ordinary ones, from SST-2 (40)")
    parser.add_argument("--report", help="also write this page, with highlighted tokens")
    options = parser.parse_args()
    job = facts(texts := planted(options.data, options.sentences))
    with TemporaryDirectory() as folder:
        job.fit(folder, nullcontext())
        why = pathkernel.transformers.load(folder).explain(job.queries)
        print_traces(texts, why)
        if options.report:
            why.report(options.report, top=3)
    if traced(why) < len(FACTS):
        sys.exit("An answer was not traced to its fact.")


if __name__ == "__main__":
    main()
