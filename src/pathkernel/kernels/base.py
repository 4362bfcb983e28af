"""The one protocol that every kernel follows."""

from abc import ABC, abstractmethod
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from pathkernel.core.batches import Batch, batch_size, is_column, map_leaves
from pathkernel.core.errors import PathKernelError
from pathkernel.core.evaluation import without_autocast
from pathkernel.core.memory import Size, memory_budget
from pathkernel.kernels.columns import check_same_columns


class Kernel(ABC):
    """A symmetric, positive semi-definite function of two examples.

    ``k(a, b)`` is the Gram matrix of two batches, ``k(a)`` that of one batch with itself, and ``k.diagonal(a)`` its
    diagonal alone. Batches hold tensors, arrays or data frames, and results are tensors on the CPU. The work is done in
    blocks that fit in ``memory``, which does not count the result and does not change it.

    A kernel never changes once made. It can be given to scikit-learn as ``SVC(kernel=k)`` or ``KernelRidge(kernel=k)``.

    >>> class Dot(Kernel):
    ...     def _gram(self, a, b):
    ...         return a @ (a if b is None else b).T
    ...     def _diagonal(self, a):
    ...         return a.square().sum(1)
    >>> Dot()(np.array([[1, 2], [3, 4]]))
    tensor([[ 5, 11],
            [11, 25]])
    """

    def __new__(cls, *_: Any, **__: Any) -> Self:
        # Imported here, since it takes most of a second that a run without kernels need not pay.
        from sklearn.gaussian_process.kernels import Kernel as ScikitKernel

        ScikitKernel.register(Kernel)  # KernelRidge calls any other callable once for each pair of rows
        return super().__new__(cls)

    def __init__(self, *, memory: Size | None = None, device: torch.device | None = None) -> None:
        self.memory = memory_budget(memory, device)
        # KernelRidge looks `__call__` up on the instance and needs an array. `k(a)` looks on the class.
        vars(self)["__call__"] = self._array

    def __call__(self, a: Batch, b: Batch | None = None) -> torch.Tensor:
        """The Gram matrix of two batches.

        Args:
            a: N examples, on the first axis of a tensor, an array or a data frame, or of several in a tuple or mapping.
            b: M examples in the same form. By default ``a``, which takes half the time.

        Returns:
            The kernel of each pair, ``(N, M)``, on the CPU.

        Raises:
            PathKernelError: If a batch is empty, two data frames differ in their columns, or the model's output is
                random, not finite, without a gradient, or depends on other examples of the batch.
        """
        check_same_columns(a, b)
        with without_autocast():
            return self._gram(as_batch(a), None if b is None or b is a else as_batch(b))

    def diagonal(self, a: Batch) -> torch.Tensor:
        """``k(a).diagonal()``, at a cost that is linear in the number of examples.

        Args:
            a: N examples, as for a call.

        Returns:
            The kernel of each example with itself, ``(N,)``, on the CPU.
        """
        with without_autocast():
            return self._diagonal(as_batch(a))

    @abstractmethod
    def _gram(self, a: Batch, b: Batch | None) -> torch.Tensor:
        """The Gram matrix of two batches of tensors. ``b`` is None where it is ``a``."""

    @abstractmethod
    def _diagonal(self, a: Batch) -> torch.Tensor: ...

    def _array(self, a: Batch, b: Batch | None = None) -> np.ndarray:
        return self(a, b).double().numpy()

    def __sklearn_clone__(self) -> Self:
        return self


def as_batch(data: Any) -> Batch:
    """``data`` with its arrays, data frames and lists of rows as tensors."""
    if isinstance(data, list) and all(map(_is_number_or_row, data)):
        data = np.array(data)
    batch = map_leaves(_as_tensor, data)
    if not batch_size(batch):
        raise PathKernelError(
            f"Found no examples in this {type(data).__name__}. Give tensors or arrays, with at least one example on "
            "the first axis."
        )
    return batch


def _is_number_or_row(item: Any) -> bool:
    return isinstance(item, Real) or (is_column(item) and bool(item) and not isinstance(item[0], str))


def _as_tensor(leaf: Any) -> Any:
    if isinstance(leaf, pd.DataFrame | pd.Series):
        table, leaf = leaf, leaf.to_numpy()
        if leaf.dtype == object and all(map(pd.api.types.is_numeric_dtype, pd.DataFrame(table).dtypes)):
            leaf = table.to_numpy(float, na_value=np.nan)  # dummies beside numbers, or nullable columns
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
        return torch.from_numpy(leaf.copy())  # torch takes neither read-only arrays nor negative strides
    return leaf.detach() if isinstance(leaf, torch.Tensor) else leaf
