"""What a GPU or a Mac does to a sweep, imitated on a CPU."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import pathkernel as pk
from pathkernel.replay import attention
from tests.models import MODELS, Apply, Case, classify, labelled
from tests.sweep.test_effects import assert_matches_finite_differences
from tests.training import Job, relative_error


def encoder():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.2, activation="gelu", batch_first=True)
    return Apply(lambda m, x: m.head(m.layer(x).mean(1)), layer=layer, head=nn.Linear(4, 3))


def grouped_and_causal():
    def forward(m, x):
        heads = m.project(x).unflatten(2, (-1, 2)).transpose(1, 2)
        dropout = 0.3 if m.training else 0.0
        mixed = F.scaled_dot_product_attention(*heads.split([4, 2, 2], 1), None, dropout, True, enable_gqa=True)
        return m.head(mixed.mean(2).flatten(1))

    return Apply(forward, project=nn.Linear(4, 16), head=nn.Linear(8, 3))


@pytest.mark.parametrize("model", [encoder, grouped_and_causal])
def test_effects_use_the_masks_that_a_fused_kernel_drew(model, tmp_path, monkeypatch):
    stock, kernel_calls = F.scaled_dot_product_attention, []

    def kernel(*inputs, **options):
        result = stock(*inputs, **options)
        if inputs[4]:  # with dropout, it stands for a fused kernel, and so must never be differentiated
            kernel_calls.append(result.register_hook(lambda _: pytest.fail("the kernel was differentiated")))
        return result

    monkeypatch.setattr(attention, "has_own_masks", lambda device: True)
    monkeypatch.setattr(attention, "_stock_attention", kernel)
    monkeypatch.setitem(MODELS, "attention", Case(model, labelled(5, 4)))
    assert_matches_finite_differences(Job("attention", lambda p: optim.SGD(p, lr=0.05), epochs=1), tmp_path)
    assert kernel_calls


@pytest.mark.parametrize("curvature", ["exact", "gauss-newton"])
def test_grad_scalers_default_scale_does_not_overflow_effects(curvature, tmp_path):
    found = []
    for half in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 16, bias=False), nn.BatchNorm1d(16), nn.GELU(), nn.Linear(16, 3))
        x, y = torch.randn(32, 16), torch.randint(3, (32,))
        optimizer = optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        scaler = torch.amp.GradScaler("cpu", enabled=half)
        with pk.record(tmp_path / str(half), model, optimizer, classify) as rec:
            for _ in range(6):
                optimizer.zero_grad()
                with torch.autocast("cpu", torch.float16, enabled=half):
                    loss = rec.loss((x, y), range(32)).mean()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
        run = pk.load(tmp_path / str(half), model, classify)
        found.append(run.effects((x[:2], y[:2]), curvature=curvature).values)
    assert relative_error(found[1], found[0]) < 0.02
