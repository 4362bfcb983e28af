"""Which training examples made a PyTorch model do what it did."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pathkernel.core.errors import PathKernelError as PathKernelError
    from pathkernel.indexing import Index as Index
    from pathkernel.indexing import build_index as build_index
    from pathkernel.indexing import load_index as load_index
    from pathkernel.kernels import alignment as alignment
    from pathkernel.kernels import nngp as nngp
    from pathkernel.kernels import ntk as ntk
    from pathkernel.kernels import tangent_kernel as tangent_kernel
    from pathkernel.optimizers import Filter as Filter
    from pathkernel.optimizers import register_optimizer as register_optimizer
    from pathkernel.recorder.recorder import Recorder as Recorder
    from pathkernel.recorder.recorder import record as record
    from pathkernel.results import Audit as Audit
    from pathkernel.results import Effects as Effects
    from pathkernel.results import Explanation as Explanation
    from pathkernel.results import KernelMachine as KernelMachine
    from pathkernel.results import LabelSummary as LabelSummary
    from pathkernel.results import Similarity as Similarity
    from pathkernel.results import Verification as Verification
    from pathkernel.results import average as average
    from pathkernel.results import load_result as load_result
    from pathkernel.run import Run as Run
    from pathkernel.run import load as load
    from pathkernel.store.recording import describe as describe
    from pathkernel.tabular.corrections import apply as apply
    from pathkernel.tabular.decisions import read_decisions as read_decisions
    from pathkernel.uncertainty import GaussianProcess as GaussianProcess
    from pathkernel.uncertainty import ensemble as ensemble
    from pathkernel.uncertainty import likelihoods as likelihoods
    from pathkernel.uncertainty import posterior as posterior

# Imported on first use, so that `pathkernel --help` does not wait for torch.
_EXPORTS = {
    "core.errors": ["PathKernelError"],
    "indexing": ["Index", "build_index", "load_index"],
    "kernels": ["alignment", "nngp", "ntk", "tangent_kernel"],
    "optimizers": ["Filter", "register_optimizer"],
    "recorder.recorder": ["Recorder", "record"],
    "store.recording": ["describe"],
    "results": [
        "Audit",
        "LabelSummary",
        "Effects",
        "Explanation",
        "KernelMachine",
        "Similarity",
        "Verification",
        "average",
        "load_result",
    ],
    "run": ["Run", "load"],
    "tabular.corrections": ["apply"],
    "tabular.decisions": ["read_decisions"],
    "uncertainty": ["GaussianProcess", "ensemble", "likelihoods", "posterior"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'pathkernel' has no attribute {name!r}")
    return getattr(import_module(f"pathkernel.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
