"""Traces facts that DistilGPT2 learned in fine-tuning to the sentences that state them, beside bergson and BM25.

Invented people each have four facts, so every fact has rivals with the same name and rivals with the same answer.
Lines of Tiny Shakespeare fill the data up. To suit one core, only the last block's four matrices are trained, and the
vocabulary is cut to the tokens that occur. The model and each method's scores are kept in the cache folder.
"""

import argparse
import math
import random
import re
from collections import Counter
from itertools import chain
from pathlib import Path

import torch
import transformers

import pathkernel as pk
from pathkernel.transformers import loss
from pathkernel.transformers.text import collate

MODEL = "distilbert/distilgpt2"
FACTS = 50
REPEATS = 12  # of each fact in training; the other sentences come once
RELATIONS = {  # as stated, in other words, and the answers
    ("was born in", "is a native of"): "Lisbon Paris Berlin Madrid Dublin Vienna Cairo Tokyo Moscow Boston Rome Oslo",
    ("plays the", "performs on the"): "trumpet piano violin guitar drums organ bass horn bell pipe keyboard drum",
    (
        "works as a",
        "earns a living as a",
    ): "doctor lawyer farmer teacher pilot nurse judge chef banker sailor clerk poet",
    ("keeps a pet", "has a tame"): "dog cat rabbit horse goat snake frog mouse duck pig fox owl",
}
SYLLABLES = [
    "or",
    "van",
    "tul",
    "hes",
    "per",
    "qui",
    "bram",
    "zol",
    "lik",
    "mar",
    "ro",
    "dex",
    "nim",
    "fa",
    "gor",
    "el",
]


def world(people, seed):
    """For each fact: the name, the relation as stated and in other words, and the answer."""
    draw, names = random.Random(seed), set()
    while len(names) < people:
        names.add(" ".join("".join(draw.sample(SYLLABLES, 2)).title() for _ in range(2)))
    return [
        (name, *words, draw.choice(answers.split())) for name in sorted(names) for words, answers in RELATIONS.items()
    ]


class Corpus:
    """Fact i is sentence i."""

    def __init__(self, data, sentences, people, seed):
        self.facts = world(people, seed)
        text = (data / "tiny-shakespeare" / "input.txt").read_text()
        lines = sorted({line for line in text.splitlines() if 3 <= len(line.split()) <= 7})
        self.texts = [f"They say that {name} {stated} {answer}." for name, stated, _, answer in self.facts]
        self.texts += random.Random(seed).sample(lines, sentences - len(self.texts))
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        asked = [" ".join(self.query(fact, reworded)) for fact in range(len(self.facts)) for reworded in (False, True)]
        self.vocabulary = sorted({token for ids in self.tokenizer([*self.texts, *asked]).input_ids for token in ids})
        self._numbers = {token: number for number, token in enumerate(self.vocabulary)}
        self.rows = [self.row(text) for text in self.texts]

    def query(self, fact, reworded):
        name, stated, other, answer = self.facts[fact]
        return f"We know {name} {other if reworded else stated}", answer

    def row(self, prompt, answer=None):
        ids = self.tokenizer(f"{prompt} {answer}" if answer else prompt).input_ids
        ids, start = [self._numbers[token] for token in ids], len(self.tokenizer(prompt).input_ids) if answer else 0
        return {"input_ids": ids, "labels": [-100] * start + ids[start:]}

    def questions(self, facts, reworded):
        return collate([self.row(*self.query(fact, reworded)) for fact in facts], 0)

    def batches(self):
        """Batches of like length, in a random order, and the sentence in each of their rows."""
        order = sorted(range(len(self.rows)), key=lambda number: len(self.rows[number]["input_ids"]))
        groups = [order[start : start + 32] for start in range(0, len(order), 32)]
        random.Random(0).shuffle(groups)
        return [collate([self.rows[number] for number in group], 0) for group in groups], list(chain(*groups))


def pretrained(corpus):
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, use_cache=False)
    table = model.transformer.wte.weight.data[corpus.vocabulary]
    model.resize_token_embeddings(len(table)).weight.data.copy_(table)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".h.5." in name and parameter.ndim == 2)
    return model.eval()


def fine_tune(model, corpus):
    """The frozen blocks give the same for a sentence each time, so they run once."""
    blocks, last = model.transformer.h, model.transformer.h[-1]
    inputs = {}
    batches, order = corpus.batches()
    found = []
    with torch.no_grad(), last.register_forward_pre_hook(lambda _, arguments: found.extend(arguments[0])):
        for batch in batches:
            model.transformer(batch["input_ids"])
    for number, hidden in zip(order, found, strict=True):
        length = len(corpus.rows[number]["input_ids"])
        inputs[number] = hidden[:length] - model.transformer.wpe.weight[:length]  # the model adds those again
    schedule = [*range(len(corpus.rows)), *list(range(len(corpus.facts))) * (REPEATS - 1)]
    random.Random(0).shuffle(schedule)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-3, fused=True)
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, math.ceil(len(schedule) / 32))
    model.transformer.h = torch.nn.ModuleList([last])
    for start in range(0, len(schedule), 32):
        chosen = schedule[start : start + 32]
        hidden = torch.nn.utils.rnn.pad_sequence([inputs[number] for number in chosen], batch_first=True)
        labels = collate([corpus.rows[number] for number in chosen], 0)["labels"]
        optimizer.zero_grad()
        model(inputs_embeds=hidden, labels=labels).loss.backward()
        optimizer.step()
        decay.step()
    model.transformer.h = blocks


@torch.no_grad()
def known(model, corpus, reworded):
    """Up to FACTS facts whose answer is the model's likeliest continuation, and how many there are of those."""
    batch = corpus.questions(range(len(corpus.facts)), reworded)
    guesses, labels = loss(model, batch)[1].argmax(2)[:, :-1], batch["labels"][:, 1:]
    found = ((guesses == labels) | (labels == -100)).all(1).nonzero()[:, 0].tolist()
    return sorted(random.Random(0).sample(found, min(FACTS, len(found)))), len(found)


def bm25(texts, queries, k1=1.2, b=0.75):
    documents = [Counter(re.findall(r"\w+", text.lower())) for text in texts]
    lengths = torch.tensor([float(words.total()) for words in documents])
    scores = torch.zeros(len(queries), len(texts))
    for row, query in zip(scores, queries, strict=True):
        for word in re.findall(r"\w+", query.lower()):
            counts = torch.tensor([float(words[word]) for words in documents])
            holders = counts.count_nonzero()
            rarity = torch.log(1 + (len(texts) - holders + 0.5) / (holders + 0.5))
            row += rarity * counts * (k1 + 1) / (counts + k1 * (1 - b + b * lengths / lengths.mean()))
    return scores


def by_index(model, corpus, questions, cache):
    batches, order = corpus.batches()
    index = pk.build_index(cache / "index", model, loss, batches, base=pretrained(corpus))
    columns = torch.tensor(order).argsort()
    yield "`index.similar`", [index.similar(batch).values[:, columns] for batch in questions]
    yield "`index.effects`", [index.effects(batch).values[:, columns] for batch in questions]


def by_bergson(model, corpus, questions, cache):
    from benchmarks.peers.trackstar import DAMPINGS, SketchIndex

    def losses(model, batch):
        return loss(model, batch)[0]

    batches, order = corpus.batches()
    modules = {name.removesuffix(".weight") for name, each in model.named_parameters() if each.requires_grad}
    peer, columns = SketchIndex(model, losses, batches, modules), torch.tensor(order).argsort()
    sketches = [peer.sketch(losses, batch) for batch in questions]
    for damping in (0.001, 0.01, *DAMPINGS):
        yield f"bergson's index, damping {damping:g}", [peer.cosines(each, damping)[:, columns] for each in sketches]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("data"), help="holds tiny-shakespeare/input.txt")
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--methods", nargs="*", choices=["index", "bergson"], default=["index", "bergson"])
    parser.add_argument("--sentences", type=int, default=5000)
    parser.add_argument("--people", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    corpus = Corpus(options.data, options.sentences, options.people, options.seed)
    cache = options.cache / f"facts-{options.sentences}-{options.people}-{options.seed}"
    cache.mkdir(parents=True, exist_ok=True)
    model = pretrained(corpus)
    if not (cache / "block.pt").exists():
        fine_tune(model, corpus)
        torch.save(model.transformer.h[-1].state_dict(), cache / "block.pt")
    model.transformer.h[-1].load_state_dict(torch.load(cache / "block.pt"))
    wordings = [(*known(model, corpus, reworded), reworded) for reworded in (False, True)]
    wordings = [wording for wording in wordings if wording[0]]
    questions = [corpus.questions(facts, reworded) for facts, _, reworded in wordings]
    typed = [[" ".join(corpus.query(fact, reworded)) for fact in facts] for facts, _, reworded in wordings]
    scores = {"BM25": [bm25(corpus.texts, each) for each in typed]}
    for method in options.methods:
        if not (cache / f"{method}.pt").exists():
            find = by_index if method == "index" else by_bergson
            torch.save(dict(find(model, corpus, questions, cache)), cache / f"{method}.pt")
        scores |= torch.load(cache / f"{method}.pt")
    names = [f"{'In other words' if reworded else 'As stated'} ({count} known)" for _, count, reworded in wordings]
    print("| Ranked first |", " | ".join(names), "|\n|---|" + "---|" * len(names))
    for name, matrices in scores.items():
        pairs = zip(matrices, wordings, strict=True)
        cells = [f"{int((each.argmax(1) == torch.tensor(facts)).sum())} of {len(facts)}" for each, (facts, *_) in pairs]
        print(f"| {name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
