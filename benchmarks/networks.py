"""The workloads' models."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn


def perceptron(*widths, activation=nn.ReLU):
    layers = [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), activation())]
    return nn.Sequential(*layers[:-1])


def image_perceptron(activation):
    return nn.Sequential(nn.Flatten(), *perceptron(784, 128, 64, 10, activation=activation))


def pooled_convolutions():
    blocks = [(nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for a, b in ((1, 16), (16, 32), (32, 64))]
    return nn.Sequential(*sum(blocks, ()), nn.Flatten(), nn.Linear(576, 10))


def strided_convolutions():
    blocks = [(nn.Conv2d(a, b, 3, 2, 1), nn.ReLU()) for a, b in ((3, 16), (16, 32), (32, 64))]
    return nn.Sequential(*sum(blocks, ()), nn.Flatten(), *perceptron(1024, 64, 10))


class Block(nn.Module):
    def __init__(self, width, heads=4):
        super().__init__()
        self.heads, self.norm, self.mix, self.out = (
            heads,
            nn.LayerNorm(width),
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
        )
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.dropout = nn.Dropout(0.1)

    def forward(self, x):
        q, k, v = self.mix(self.norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        x = x + self.dropout(self.out(attended))
        return x + self.dropout(self.feed(x))


class GPT(nn.Module):
    def __init__(self, vocabulary, length, width=128):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.blocks = nn.Sequential(Block(width), Block(width), nn.LayerNorm(width))
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, x):
        hidden = self.tokens(x) + self.positions(torch.arange(x.shape[1], device=x.device))
        return F.linear(self.blocks(hidden), self.tokens.weight)


class Residual(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.body = nn.Sequential(*normalised(channels, channels), *normalised(channels, channels)[:2])

    def forward(self, x):
        return F.relu(x + self.body(x))


def normalised(inputs, outputs, stride=1):
    return nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)


def residual_network():
    stages = (*normalised(3, 16, 2), Residual(16), *normalised(16, 32, 2), Residual(32))
    return nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
