"""The jobs whose retraining the index is scored against, and those on which its constants were chosen."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from torch import nn, optim

import pathkernel as pk
from benchmarks import networks, workloads
from benchmarks.data import cifar10n, cifar_images, idx_images
from benchmarks.workloads import Workload

TINY_BERT = "google/bert_uncased_L-2_H-128_A-2"
TOKENS = 24


class Classifier(nn.Module):
    """A pretrained encoder with a new head. It takes padded token ids, as the peers' wrappers expect one tensor."""

    def __init__(self, classes, *, train_embeddings):
        import transformers

        super().__init__()
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.network = transformers.BertForSequenceClassification.from_pretrained(
            TINY_BERT, num_labels=classes, attn_implementation="eager"
        )
        self.network.bert.embeddings.requires_grad_(train_embeddings)
        self.train()

    @property
    def encoder(self):
        return self.network.bert

    def forward(self, tokens):
        padding = (tokens == 0)[:, None, None, :] * -1e9
        return self.network(input_ids=tokens, attention_mask=padding).logits


def short_texts(texts, labels, count):
    """Token ids and labels of a random `count` of the texts that have at most TOKENS tokens."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(TINY_BERT)
    rows = tokenizer(list(texts), padding="max_length", max_length=TOKENS)["input_ids"]
    table = pd.DataFrame({"tokens": rows, "label": pd.factorize(labels, sort=True)[0]})
    table = table[table.tokens.map(len) == TOKENS].sample(count, random_state=0)
    return torch.tensor(table.tokens.tolist()), torch.tensor(table.label.tolist())


def bert(data):
    """BERT-tiny, fine-tuned on 1,024 short sentences of SST-2, with its embeddings frozen."""
    train, test = (pd.read_csv(Path(data) / "sst2" / f"{split}.csv") for split in ("train", "dev"))
    return Workload(
        "bert-tiny",
        partial(Classifier, 2, train_embeddings=False),
        partial(optim.AdamW, lr=3e-4, fused=True),
        short_texts(train.text, train.label, 1024),
        short_texts(test.text, test.label, 256),
        epochs=3,
        batch=32,
        schedule=linear_decay,
    )


def linear_decay(optimizer, steps):
    return optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)


def short_resnet(data):
    """`resnet` on the first 2,560 images for 8 epochs."""
    job = workloads.resnet(cifar10n(data, "aggre_label", 2560), cifar_images(data, "test", 1000), epochs=8)
    return replace(job, name="short resnet")


def index_of(workload, way, model, run):
    """The index of the recorded `run`, or that of its final `model`: alone, or with the pretrained base."""
    if way == "run":
        return workload.load(run).index()
    base = workload.network().encoder if way == "base" else None
    data = workload.loader() if workload.dataset else workload.data
    return pk.build_index(run.with_name(f"{way}.index"), model, workload.loss, data, base=base)


SCORED = {
    "momentum": lambda _: workloads.mlp("momentum"),
    "adamw": lambda _: workloads.mlp("adamw"),
    "cnn": lambda _: workloads.cnn(),
    "gpt": workloads.gpt,
    "resnet": short_resnet,
    "bert": bert,
}


def digits(data):
    images, labels = idx_images(Path(data) / "mnist", "train", 4256)
    images = (images - images.mean()) / images.std()
    network = partial(networks.image_perceptron, nn.ReLU)
    train, test = (images[:4000], labels[:4000]), (images[4000:], labels[4000:])
    return Workload("digits", network, partial(optim.Adam, lr=2e-3), train, test, epochs=8)


def later_images(data, count):
    """CIFAR-10 images that `short_resnet` does not use: so many for training, and 256 for queries."""
    parts = cifar10n(data, "clean_label", 10240)
    return tuple(part[5120 : 5120 + count] for part in parts), tuple(part[-256:] for part in parts)


def strided(data):
    optimizer = partial(optim.AdamW, lr=2e-3)
    return Workload("strided", networks.strided_convolutions, optimizer, *later_images(data, 2560), epochs=8)


def normalised(data):
    job = workloads.resnet(*later_images(data, 1536), epochs=6)
    return replace(job, name="normalised", batch=64, dataset=None)


def messages(data):
    """A character model of text messages."""
    text = "\n".join(pd.read_csv(next((Path(data) / "sms-spam").glob("*.csv"))).text).lower()
    alphabet, codes = torch.tensor(list(text.encode("ascii", "ignore"))).unique(return_inverse=True)
    passages = codes.unfold(0, 25, 24)
    train, test = ((part[:, :-1].clone(), part[:, 1:].clone()) for part in (passages[:1024], passages[-256:]))
    return Workload(
        "messages",
        partial(networks.GPT, len(alphabet), 24, 64),
        partial(optim.AdamW, lr=2e-3),
        train,
        test,
        workloads.next_token,
        workloads.log_likelihood,
        epochs=4,
        clip=1.0,
    )


def intents(data):
    """BERT-tiny, fine-tuned in full on eight intents of Banking77."""
    table = pd.read_csv(Path(data) / "banking77" / "train.csv")
    table = table[table.category.isin(table.category.unique()[:8])]
    tokens, labels = short_texts(table.text, table.category, 768)
    return Workload(
        "intents",
        partial(Classifier, 8, train_embeddings=True),
        partial(optim.AdamW, lr=5e-4, fused=True),
        (tokens[:512], labels[:512]),
        (tokens[512:], labels[512:]),
        epochs=4,
        batch=32,
        schedule=linear_decay,
    )


TUNING = {make.__name__: make for make in (digits, strided, normalised, messages, intents)}
