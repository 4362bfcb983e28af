"""The matrix product that most of the time goes into."""

from functools import cache

import torch
from torch import Tensor

from pathkernel.core.torch_private import onednn_inner_products

_WORTH_A_PRIMITIVE = 2**21  # multiplications; below this oneDNN's set-up costs more than it saves
AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
# The library behind torch.mm leaves AVX-512 unused on AMD processors, where oneDNN is then over twice as fast.
# With AVX2 alone, torch.mm is a little faster.
_ONEDNN = torch.backends.mkldnn.is_available() and AVX512


def inner_products(a: Tensor, b: Tensor) -> Tensor:
    """``a @ b.T`` for plain matrices, outside autograd. ``b`` gets repacked, so it had better be the smaller one."""
    if _suits_onednn(a, b):
        return onednn_inner_products(a.detach().contiguous(), b.detach().contiguous())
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
    is_large = min(len(a), len(b)) >= 8 and a.numel() * len(b) >= _WORTH_A_PRIMITIVE
    return is_large and _onednn_agrees()


@cache
def _onednn_agrees() -> bool:
    """Torch does not promise to keep that kernel. Small whole numbers make the comparison exact."""
    numbers = torch.arange(15, device="cpu").view(5, 3) - 7
    a, b = numbers[:2], numbers[2:]
    try:
        return onednn_inner_products(a.float(), b.float()).tolist() == (a @ b.T).tolist()
    except Exception:  # a changed name can fail in any way
        return False
