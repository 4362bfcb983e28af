"""The models along a training path, as one private module whose weights are swapped."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from threading import RLock

import torch
from torch import Tensor, nn

from pathkernel.core import randomness, torch_private
from pathkernel.core.errors import PathKernelError
from pathkernel.core.losses import Loss
from pathkernel.core.memory import bytes_in
from pathkernel.core.models import FlatModel, copy_model

Weights = Mapping[str, Tensor]
"""The parameters and buffers in which a model differs from the final one."""
_LARGE = 10**7  # weights


class ModelPath:
    """A copy of the final model, in eval mode, that can take the weights of the models before it.

    Frozen parameters keep the user's storage, so that a large base is in memory once.

    Args:
        model: The final model.
        loss: The loss that it was trained with.
        trained: The names of the parameters that gradients are taken for.
        memory: Earlier models stay on the model's device if they fit in a quarter of this many bytes.
    """

    def __init__(self, model: nn.Module, loss: Loss, trained: Collection[str], memory: int) -> None:
        frozen = [each for name, each in model.named_parameters() if name not in trained and type(each) is nn.Parameter]
        with torch.inference_mode(False):
            self.model = copy_model(model, share=frozen).eval()
        self.loss, self.memory = loss, memory
        self.flat = FlatModel(self.model)
        self.trained = {name: self.flat.parameters[name] for name in trained}
        self.device = next(iter(self.trained.values())).device
        for name, parameter in self.flat.parameters.items():
            parameter.requires_grad_(name in trained)
        self._tensors = self.flat.parameters | self.flat.buffers()
        self.final: Weights = {name: tensor.data for name, tensor in self._tensors.items()}
        self._shared = [(each, torch_private.version(each)) for each in frozen]
        self._earlier: Sequence[Weights] = []
        self._swapped: set[str] = set()
        self._lock = RLock()  # two threads must not swap the weights under each other
        self._recurrent = any(isinstance(each, nn.RNNBase) for each in self.flat.modules)

    def __len__(self) -> int:
        return len(self._earlier) + 1

    @property
    def middle(self) -> int:
        return (len(self) - 1) // 2

    @property
    def shares(self) -> list[float]:
        """Each model's weight in an average. They fall along the path, since early steps shape all later ones."""
        count = len(self)
        return [2 * (count - number) / (count * (count + 1)) for number in range(count)]

    def follow(self, earlier: Sequence[Weights]) -> None:
        """Makes the path ``earlier``, and then the final model."""
        fits = sum(bytes_in(weights.values()) for weights in earlier) <= self.memory / 4
        self._earlier = [self._placed(weights) for weights in earlier] if fits else earlier

    def go_to(self, number: int) -> None:
        self.take(self._earlier[number] if number < len(self._earlier) else {})

    def take(self, weights: Weights) -> None:
        """Gives the module these ``weights``, which are not copied, and the final ones elsewhere."""
        for name in self._swapped - weights.keys():
            self._tensors[name].data = self.final[name]
        for name, tensor in self._placed(weights).items():
            self._tensors[name].data = tensor
        self._swapped = set(weights)

    def __iter__(self) -> Iterator[nn.Module]:
        """The module, with each model's weights in turn."""
        for number in range(len(self)):
            self.go_to(number)
            yield self.model

    @contextmanager
    def working(self) -> Iterator[None]:
        """Shields the work from the caller's autograd and autocast modes, and the caller's generators from it."""
        if any(torch_private.version(each) != version for each, version in self._shared):
            raise PathKernelError("The model's frozen weights changed after the index was opened. Build it again.")
        with (
            self._lock,
            randomness.undisturbed(self.device),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.compiler.set_stance("force_eager"),  # a compiled graph hides its layers
            torch.autocast(self.device.type, enabled=False),
            self.plain_recurrence(),
        ):
            yield

    def plain_recurrence(self) -> AbstractContextManager:
        """cuDNN's recurrent layers have no gradient in eval mode."""
        needed = self._recurrent and self.device.type == "cuda"
        return torch.backends.cudnn.flags(enabled=False) if needed else nullcontext()

    def _placed(self, weights: Weights) -> Weights:
        return {name: tensor.to(self.final[name]) for name, tensor in weights.items()}


def trained_names(model: nn.Module) -> list[str]:
    """The parameters that require a gradient. Where none does, all that could."""
    floating = {name: each for name, each in model.named_parameters() if each.is_floating_point() and each.numel()}
    if not floating:
        raise PathKernelError("The model has no weights, so no example can have changed it. Give a trained network.")
    return [name for name, each in floating.items() if each.requires_grad] or list(floating)


def is_large(model: nn.Module) -> bool:
    """Whether gradients cost far more than anything that is done with their vectors."""
    return sum(each.numel() for each in model.parameters()) >= _LARGE


def most_models(model: nn.Module) -> int:
    """Each costs a pass over the data, and a gradient for each query."""
    return 4 if is_large(model) else 10
