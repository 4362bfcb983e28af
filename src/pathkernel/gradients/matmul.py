"""The matrix product that most of the time goes into."""

import torch
from torch import Tensor

_WORTH_A_PRIMITIVE = 2**21  # multiplications; below this oneDNN's set-up costs more than it saves
AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
# The library behind torch.mm leaves AVX-512 unused on AMD processors, where oneDNN is then over twice as fast.
# With AVX2 alone, torch.mm is a little faster.
_ONEDNN = torch.backends.mkldnn.is_available() and AVX512


def inner_products(a: Tensor, b: Tensor) -> Tensor:
    """``a @ b.T`` for plain matrices, outside autograd. ``b`` gets repacked, so it had better be the smaller one."""
    if _suits_onednn(a, b):
        return torch.ops.mkldnn._linear_pointwise(
            a.detach().contiguous(), b.detach().contiguous(), None, "none", [], ""
        )
    return a @ b.T


def add_inner_products(total: Tensor, a: Tensor, b: Tensor, alpha: float) -> None:
    """``total += alpha * a @ b.T``."""
    if _suits_onednn(a, b):
        total.add_(inner_products(a, b), alpha=alpha)
    else:
        total.addmm_(a, b.T, alpha=alpha)


def _suits_onednn(a: Tensor, b: Tensor) -> bool:
    if not (_ONEDNN and a.is_cpu and a.dtype == b.dtype == torch.float32):
        return False
    return min(len(a), len(b)) >= 8 and a.numel() * len(b) >= _WORTH_A_PRIMITIVE
