"""What each loop in docs/recipes.md starts from: a small model, its data, and the queries to ask afterwards."""

import importlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.data import DataLoader, TensorDataset

from tests.models import Apply

VOCABULARY = 11


def pictures(channels=1, side=8):
    labels = torch.arange(16) % 2
    images = torch.rand(16, channels, side, side) * 0.6 + 0.4 * labels.view(-1, 1, 1, 1)
    return {"loader": DataLoader(TensorDataset(images, labels), 4, shuffle=True), "queries": (images[:2], labels[:2])}


def classifier():
    features = [nn.Conv2d(1, 3, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.25), nn.Flatten()]
    model = nn.Sequential(*features, nn.Linear(27, 2), nn.LogSoftmax(1))
    optimizer = optim.Adadelta(model.parameters())
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": optim.lr_scheduler.StepLR(optimizer, 1, 0.7),
        **pictures(),
    }


class GPT(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(4, width)
        self.norm, self.attention = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width), nn.Dropout(0.1))
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, x, targets):
        hidden = self.tokens(x) + self.positions(torch.arange(x.shape[1]))
        heads = (part.view(*x.shape, 2, -1).transpose(1, 2) for part in self.attention(self.norm(hidden)).chunk(3, 2))
        hidden = hidden + F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        logits = self.head(hidden + self.mlp(hidden))
        return logits, F.cross_entropy(logits.view(-1, VOCABULARY), targets.view(-1), ignore_index=-1)


def language():
    """As many tokens as examples in a batch, which is the hardest to tell apart."""
    text = torch.randint(VOCABULARY, (24,))
    queries = text[:8].view(2, 4), text[1:9].view(2, 4)
    return {"model": GPT(), "text": text, "block_size": 4, "batch_size": 4, "max_iters": 5, "queries": queries}


def gpt():
    names = language()
    optimizer = optim.AdamW(names["model"].parameters(), betas=(0.9, 0.95), weight_decay=0.1)
    return names | {"optimizer": optimizer, "accumulation": 3, "get_lr": lambda step: 0.003 * (step + 1)}


def muon():
    if not hasattr(optim, "Muon"):
        pytest.skip("this torch has no Muon")
    names = language()
    named = dict(names["model"].named_parameters())
    hidden = [name for name in named if named[name].ndim == 2 and name.startswith(("attention", "mlp"))]
    others = [named[name] for name in named if name not in hidden]
    return names | {"muon": optim.Muon([named[name] for name in hidden], lr=0.02), "adamw": optim.AdamW(others)}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.drop = nn.Embedding(VOCABULARY, 5), nn.Dropout(0.2)
        self.rnn, self.decoder = nn.LSTM(5, 5, 2, dropout=0.2), nn.Linear(5, VOCABULARY)

    def forward(self, data, hidden):
        output, hidden = self.rnn(self.drop(self.encoder(data)), hidden)
        return F.log_softmax(self.decoder(self.drop(output)).view(-1, VOCABULARY), dim=1), hidden

    def init_hidden(self, size):
        return torch.zeros(2, size, 5), torch.zeros(2, size, 5)


def lstm():
    """The last batch of an epoch is square."""
    model, columns = Recurrent(), torch.randint(VOCABULARY, (12, 3))
    queries = columns[:4, :2].contiguous(), columns[1:5, :2].contiguous(), model.init_hidden(2)
    sizes = {"batch_size": 3, "bptt": 4, "lr": 5.0}
    return {"model": model, "columns": columns, "criterion": nn.NLLLoss(), "queries": queries, **sizes}


def vae():
    def forward(model, images):
        mean, log_variance = model.encoder(images.view(-1, 64)).chunk(2, 1)
        spread = torch.exp(0.5 * log_variance)
        return model.decoder(mean + torch.randn_like(spread) * spread).sigmoid(), mean, log_variance

    def loss_function(images, rebuilt, mean, log_variance):
        error = F.binary_cross_entropy(rebuilt, images.view(-1, 64), reduction="sum")
        return error - 0.5 * torch.sum(1 + log_variance - mean.pow(2) - log_variance.exp())

    model, names = Apply(forward, encoder=nn.Linear(64, 4), decoder=nn.Linear(2, 64)), pictures()
    names |= {"model": model, "optimizer": optim.Adam(model.parameters()), "loss_function": loss_function}
    return names | {"queries": names["queries"][0]}


def gan():
    def discriminator_loss(nets, real):
        fake = nets["g"](torch.randn(len(real), 3, 1, 1)).detach()
        on_real = F.binary_cross_entropy(nets["d"](real).view(-1), torch.ones(len(real)))
        return on_real + F.binary_cross_entropy(nets["d"](fake).view(-1), torch.zeros(len(real)))

    def generator_loss(nets):
        return F.binary_cross_entropy(nets["d"](nets["g"](torch.randn(4, 3, 1, 1))).view(-1), torch.ones(4))

    generator = [nn.ConvTranspose2d(3, 2, 4), nn.BatchNorm2d(2), nn.ReLU(True), nn.ConvTranspose2d(2, 1, 4, 2, 1)]
    discriminator = [nn.Conv2d(1, 2, 4, 2, 1), nn.BatchNorm2d(2), nn.LeakyReLU(0.2, True), nn.Conv2d(2, 1, 4)]
    nets = nn.ModuleDict({"g": nn.Sequential(*generator, nn.Tanh()), "d": nn.Sequential(*discriminator, nn.Sigmoid())})
    names = pictures() | {f"optimizer_{key}": optim.Adam(nets[key].parameters(), betas=(0.5, 0.999)) for key in nets}
    names |= {"discriminator_loss": discriminator_loss, "generator_loss": generator_loss, "nets": nets}
    return names | {"model": nets, "objective": discriminator_loss, "queries": names["queries"][0]}


def timm():
    timm = pytest.importorskip("timm")
    for part in ("data", "loss", "optim", "scheduler", "utils"):
        importlib.import_module(f"timm.{part}")
    sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 8, "depth": 1, "num_heads": 2, "num_classes": 3}
    model = timm.models.VisionTransformer(**sizes, drop_path_rate=0.1)
    optimizer = timm.optim.create_optimizer_v2(model, "adamw", lr=0.01, weight_decay=0.05)
    names = pictures(channels=3)
    images, labels = names["queries"]
    return names | {
        "timm": timm,
        "model": model,
        "optimizer": optimizer,
        "scheduler": timm.scheduler.CosineLRScheduler(optimizer, t_initial=3),
        "model_ema": timm.utils.ModelEmaV3(model, decay=0.8),
        "mixup": timm.data.Mixup(mixup_alpha=0.8, cutmix_alpha=1.0, num_classes=3),
        "criterion": timm.loss.SoftTargetCrossEntropy(),
        "queries": (images, F.one_hot(labels, 3).float()),
    }


def diffusion():
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [4]}
    model = diffusers.UNet2DModel(4, 1, 1, layers_per_block=1, norm_num_groups=2, attention_head_dim=4, **blocks)
    names = pictures(side=4) | {"model": model, "optimizer": optim.AdamW(model.parameters()), "epochs": 1}
    queries = names["queries"][0], torch.randn(2, 1, 4, 4), torch.tensor([5, 30])
    return names | {"noising": diffusers.DDPMScheduler(50), "queries": queries}


def graph():
    geometric = pytest.importorskip("torch_geometric")

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = geometric.nn.GCNConv(4, 5), geometric.nn.GCNConv(5, 2)

        def forward(self, x, edges):
            return self.second(F.dropout(self.first(x, edges).relu(), 0.5, self.training), edges)

    x, model = torch.randn(20, 4), Network()
    data = geometric.data.Data(
        x, torch.randint(20, (2, 50)), y=(x[:, 0] > 0).long(), train_mask=torch.arange(20) % 4 > 0
    )
    optimizer = optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
    return {"model": model, "optimizer": optimizer, "graph": data, "epochs": 6, "queries": torch.tensor([0, 4])}


def accelerate():
    accelerate = pytest.importorskip("accelerate")
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=3)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 6), nn.Tanh(), nn.Linear(6, 2))
    return {
        "accelerator": accelerator,
        "model": model,
        "optimizer": optim.AdamW(model.parameters(), 0.01),
        **pictures(),
    }


class Factors(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(6, 3, sparse=True), nn.Embedding(5, 3, sparse=True)

    def forward(self, users, items):
        return (self.users(users) * self.items(items)).sum(1)


def recommender():
    model, ratings = Factors(), TensorDataset(torch.arange(16) % 6, torch.arange(16) % 5, torch.rand(16) * 5)
    optimizer = optim.SparseAdam(list(model.parameters()), lr=0.05)
    return {"model": model, "optimizer": optimizer, "loader": DataLoader(ratings, 4, True), "queries": ratings[:2]}
