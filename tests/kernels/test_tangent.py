import pytest
import torch
from torch import nn

from pathkernel.core.errors import PathKernelError
from pathkernel.gradients import convolution
from pathkernel.gradients.factors import Lookup
from pathkernel.kernels import tangent_kernel
from pathkernel.kernels.tangent import TangentKernel
from tests.kernels.naive import Lambda, jacobian, mlp


def tied(embedding, layer, tokens):
    return layer(embedding(tokens)).mean(1) @ embedding.weight.T


def experts(a, b, x):
    """A block of examples may leave one of the layers out."""
    return torch.stack([a(row) if row[0] > 0 else b(row) for row in x])


MODELS = {
    "mlp": lambda: (mlp(torch.relu, outputs=3), torch.randn(7, 4)),
    "cnn": lambda: (
        nn.Sequential(
            nn.Conv2d(2, 4, 3),
            nn.BatchNorm2d(4),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Dropout(),
            nn.Linear(16, 3),
        ),
        torch.randn(7, 2, 6, 6),
    ),
    "wide cnn": lambda: (
        nn.Sequential(
            *(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(8, 32, (2, 3), stride=(1, 2), padding=(2, 1), dilation=(2, 1)), nn.ReLU()),
            *(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(128, 2)),
        ),
        torch.randn(7, 3, 12, 14),
    ),
    "cnn that calls view": lambda: (
        Lambda(lambda conv, head, x: head(conv(x).view(len(x), -1).tanh()), nn.Conv2d(2, 3, 3), nn.Linear(12, 2)),
        torch.randn(7, 2, 4, 4),
    ),
    "frames": lambda: (
        Lambda(lambda conv, x: conv(x.flatten(0, 1)).tanh().view(len(x), 2, -1).sum(2), nn.Conv2d(2, 3, 3)),
        torch.randn(7, 2, 2, 5, 5),
    ),
    "short sequences": lambda: (
        Lambda(lambda net, x: net(x).sum(1), mlp(torch.tanh, width=32, outputs=2)),
        torch.randn(7, 2, 4),
    ),
    "tied transformer": lambda: (
        Lambda(tied, nn.Embedding(5, 8), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)),
        torch.randint(5, (7, 3)),
    ),
    "bag of tokens": lambda: (
        Lambda(lambda table, x: table(x).tanh().sum(1), nn.Embedding(12, 2, padding_idx=0)),
        torch.randint(12, (7, 4)),
    ),
    "lstm": lambda: (Lambda(lambda rnn, x: rnn(x)[0][:, -1], nn.LSTM(4, 3, batch_first=True)), torch.randn(7, 3, 4)),
    "matrix on the right": lambda: (
        Lambda(lambda layer, x: (x @ layer.weight).cumsum(1).tanh(), nn.Linear(3, 4, bias=False)),
        torch.randn(7, 4),
    ),
    "experts": lambda: (Lambda(experts, nn.Linear(4, 2), nn.Linear(4, 2)), torch.randn(7, 4)),
}


@pytest.mark.parametrize("memory", [None, 1])
@pytest.mark.parametrize("name", MODELS)
def test_equals_products_of_naive_jacobians(name, memory):
    model, x = MODELS[name]()
    model, x = model.double(), x.double() if x.is_floating_point() else x
    kernels = {output: tangent_kernel(model, output=output, memory=memory) for output in ("trace", "full", 1)}
    rows = jacobian(model, model.eval()(x))
    for output, features in (("trace", rows.flatten(1)), ("full", rows.flatten(0, 1)), (1, rows[:, 1])):
        expected = features @ features.T
        torch.testing.assert_close(kernels[output](x), expected)
        torch.testing.assert_close(kernels[output](x, x[:2]), expected[:, : 2 * len(features) // len(x)])
        torch.testing.assert_close(kernels[output].diagonal(x), expected.diagonal())


@pytest.mark.parametrize("name", ["mlp", "wide cnn"])
def test_an_elementwise_metric_gives_the_naive_products_in_large_blocks(name, monkeypatch):
    monkeypatch.setattr(convolution, "CORE_CACHE", 2**18)
    model, x = MODELS[name]()
    model, x = model.double(), torch.randn(150, *x.shape[1:], dtype=torch.float64)
    metrics = {name: torch.rand_like(value) for name, value in model.named_parameters()}
    rows = jacobian(model, model(x))[:, 0]
    expected = rows * torch.cat([metric.flatten() for metric in metrics.values()]) @ rows.T
    kernel = TangentKernel(model, metrics, 0, None)
    torch.testing.assert_close(kernel(x), expected)
    torch.testing.assert_close(kernel(x, x[:70]), expected[:, :70])
    torch.testing.assert_close(kernel.diagonal(x), expected.diagonal())


def test_the_output_can_be_any_function_of_a_batch():
    model, batch = mlp(torch.tanh, outputs=3), {"x": torch.randn(5, 4), "y": torch.randint(3, (5,))}

    def log_likelihood(model, batch):
        return -nn.functional.cross_entropy(model(batch["x"]), batch["y"], reduction="none")

    rows = jacobian(model, log_likelihood(model, batch))
    torch.testing.assert_close(tangent_kernel(model, output=log_likelihood)(batch), rows @ rows.T)


def test_tuples_and_mappings_are_spread_over_the_arguments():
    model, a, b = nn.Bilinear(2, 3, 1), torch.randn(4, 2), torch.randn(4, 3)
    expected = (a @ a.T) * (b @ b.T) + 1
    torch.testing.assert_close(tangent_kernel(model)((a, b)), expected)
    torch.testing.assert_close(tangent_kernel(model)({"input2": b, "input1": a}), expected)


def test_whole_numbers_serve_as_features():
    kernel, x = tangent_kernel(mlp(torch.relu)), torch.randint(5, (3, 4))
    torch.testing.assert_close(kernel(x.numpy()), kernel(x.float()))


def test_a_vocabulary_is_never_formed_for_each_example(monkeypatch):
    formed, dense = [], Lookup.dense
    monkeypatch.setattr(Lookup, "dense", lambda self: formed.append(self.shape[0]) or dense(self))
    kernel, tokens = tangent_kernel(nn.Embedding(1000, 1)), torch.tensor([[5], [900], [5]])
    assert kernel(tokens).tolist() == [[1, 0, 1], [0, 1, 0], [1, 0, 1]]
    assert kernel.diagonal(tokens).tolist() == [1, 1, 1]
    assert max(formed) <= 3


def test_one_number_for_each_example_is_one_feature():
    kernel = tangent_kernel(mlp(torch.relu, inputs=1, outputs=2))
    torch.testing.assert_close(kernel([1, 2.5, -3]), kernel(torch.tensor([[1], [2.5], [-3]])))


def test_frozen_parameters_do_not_count():
    model, x = mlp(torch.relu), torch.randn(5, 4)
    model[:-1].requires_grad_(False)
    features = model[:-1](x)
    torch.testing.assert_close(tangent_kernel(model)(x), features @ features.T + 1)


def test_the_model_and_the_examples_are_left_alone_and_later_training_does_not_count():
    model, x = nn.Sequential(nn.ReLU(inplace=True), mlp(torch.tanh)), torch.randn(5, 4)
    kernel, original = tangent_kernel(model), x.clone()
    before = kernel(x)
    nn.init.zeros_(model[1][0].weight)
    with torch.inference_mode():
        torch.testing.assert_close(kernel(x.clone()), before)
    assert torch.equal(x, original)
    assert model.training
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(
    ("model", "output", "message"),
    [
        (nn.Linear(4, 2), "sum", "'trace', 'full'"),
        (nn.Linear(4, 2), 2, "the model has 2"),
        (nn.Linear(4, 2), lambda model, x: model(x).sum(), "one number for each example"),
        (nn.Linear(5, 2), "trace", "fails on these examples"),
        (nn.GRU(4, 2), "trace", "tuple"),
        (nn.Linear(4, 2).requires_grad_(False), "trace", "no trainable parameter"),
        (Lambda(lambda layer, x: layer(x) / 0, nn.Linear(4, 2)), "trace", "NaN or infinity"),
    ],
)
def test_bad_input_is_refused(model, output, message):
    with pytest.raises(PathKernelError, match=message):
        tangent_kernel(model, output=output)(torch.randn(3, 4))
