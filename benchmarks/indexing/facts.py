"""Traces facts that DistilGPT2 learned in fine-tuning to the sentences that state them, beside bergson and BM25.

Invented people each have four facts, so every fact has rivals with the same name and rivals with the same answer.
Lines of Tiny Shakespeare fill the data up. To suit one core, only the last block's four matrices are trained, and the
vocabulary is cut to the tokens that occur. The frozen blocks run once, and every method is given the last block with
their results, which leaves all gradients as they are. The cache folder keeps each stage.
"""

import argparse
import copy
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


def pretrained(corpus):
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, use_cache=False)
    table = model.transformer.wte.weight.data[corpus.vocabulary]
    model.resize_token_embeddings(len(table)).weight.data.copy_(table)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".h.5." in name and parameter.ndim == 2)
    return model.eval()


def by_length(rows):
    """Groups of the numbers of rows of like length, in a random order."""
    order = sorted(range(len(rows)), key=lambda number: len(rows[number]["labels"]))
    groups = [order[start : start + 32] for start in range(0, len(order), 32)]
    random.Random(0).shuffle(groups)
    return groups


@torch.no_grad()
def through_frozen_blocks(model, rows):
    """The rows with the last block's inputs in place of their tokens."""
    body, found, groups = model.transformer, [], by_length(rows)
    with body.h[-1].register_forward_pre_hook(lambda _, arguments: found.extend(arguments[0])):
        for group in groups:
            body(collate([rows[number] for number in group], 0)["input_ids"])
    results = {}
    for number, hidden in zip(chain(*groups), found, strict=True):
        labels = rows[number]["labels"]
        positions = body.wpe.weight[: len(labels)]  # which the model adds again
        results[number] = {"inputs_embeds": hidden[: len(labels)] - positions, "labels": labels}
    return [results[number] for number in range(len(rows))]


def batch_of(rows, numbers):
    return collate([rows[number] for number in numbers], 0)


def fine_tuned(model, rows, facts):
    model = copy.deepcopy(model)
    schedule = [*range(len(rows)), *list(range(facts)) * (REPEATS - 1)]
    random.Random(0).shuffle(schedule)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-3, fused=True)
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, math.ceil(len(schedule) / 32))
    for start in range(0, len(schedule), 32):
        optimizer.zero_grad()
        model(**batch_of(rows, schedule[start : start + 32])).loss.backward()
        optimizer.step()
        decay.step()
    return model.state_dict()


@torch.no_grad()
def known(model, questions):
    """The facts whose answer is the model's likeliest continuation."""
    batch = collate(questions, 0)
    guesses, labels = loss(model, batch)[1].argmax(2)[:, :-1], batch["labels"][:, 1:]
    return ((guesses == labels) | (labels == -100)).all(1).nonzero()[:, 0].tolist()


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


def by_index(model, base, batches, questions, folder):
    index = pk.build_index(folder / "index", model, loss, batches, base=base)
    return {
        "`index.similar`": [index.similar(batch).values for batch in questions],
        "`index.effects`": [index.effects(batch).values for batch in questions],
    }


def by_bergson(model, batches, questions):
    from benchmarks.peers.trackstar import DAMPINGS, SketchIndex

    def losses(model, batch):
        return loss(model, batch)[0]

    modules = {name.removesuffix(".weight") for name, each in model.named_parameters() if each.requires_grad}
    peer = SketchIndex(copy.deepcopy(model).requires_grad_(), losses, batches, modules)
    sketches = [peer.sketch(losses, batch) for batch in questions]
    return {
        f"bergson's index, damping {damping:g}": [peer.cosines(each, damping) for each in sketches]
        for damping in (0.001, 0.01, *DAMPINGS[:2])
    }


def cached(file, make):
    if not file.exists():
        torch.save(make(), file)
    return torch.load(file)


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
    base, facts = pretrained(corpus), range(len(corpus.facts))
    texts = [[corpus.query(fact, reworded) for fact in facts] for reworded in (False, True)]
    tokenised = [corpus.rows, *([corpus.row(*query) for query in queries] for queries in texts)]
    rows, *wordings = cached(cache / "inputs.pt", lambda: [through_frozen_blocks(base, each) for each in tokenised])
    base.transformer.h = base.transformer.h[-1:]
    model = copy.deepcopy(base)
    model.load_state_dict(cached(cache / "model.pt", lambda: fine_tuned(base, rows, len(facts))))

    learned = [known(model, questions) for questions in wordings]
    chosen = [sorted(random.Random(0).sample(each, min(FACTS, len(each)))) for each in learned]
    questions = list(map(batch_of, wordings, chosen))
    groups = by_length(rows)
    batches, order = [batch_of(rows, group) for group in groups], list(chain(*groups))
    typed = [[" ".join(queries[fact]) for fact in each] for queries, each in zip(texts, chosen, strict=True)]
    scores = {"BM25": [bm25([corpus.texts[number] for number in order], each) for each in typed]}
    if "index" in options.methods:
        scores |= cached(cache / "index.pt", lambda: by_index(model, base, batches, questions, cache))
    if "bergson" in options.methods:
        scores |= cached(cache / "bergson.pt", lambda: by_bergson(model, batches, questions))

    print(
        f"Of {len(facts)} facts, the model knows {len(learned[0])} as stated, and {len(learned[1])} in other words.\n"
    )
    print("| Ranked first | As stated | In other words |\n|---|---|---|")
    for name, matrices in scores.items():
        cells = []
        for matrix, wanted in zip(matrices, chosen, strict=True):
            firsts = torch.tensor(order)[matrix.argmax(1)]
            cells.append(f"{int((firsts == torch.tensor(wanted)).sum())} of {len(wanted)}")
        print(f"| {name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
