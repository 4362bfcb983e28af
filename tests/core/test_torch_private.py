"""Each private name of torch is really used, and losing it changes no answer or is refused by name."""

import ast
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import pathkernel
from pathkernel.core import torch_private

SOURCE = Path(pathkernel.__file__).parent


def updated(update):
    targets = [torch.ones(2), torch.ones(1)]
    update(targets, [torch.full((2,), 2.0), torch.full((1,), 3.0)])
    return torch.cat(targets).tolist()


def versions():
    tensor = torch.zeros(3)
    before, again = torch_private.version(tensor), torch_private.version(tensor)
    return before == again, before == torch_private.version(tensor.add_(1))


def order_of_callbacks():
    calls, x = [], torch.ones(1, requires_grad=True)
    x.register_hook(lambda _: calls.append("last hook"))
    y = 2 * x
    y.register_hook(lambda _: torch_private.after_backward(lambda: calls.append("end")))
    y.backward()
    return calls


def compiled_in_place():
    module = nn.Identity()
    module.compile(backend="eager")
    return torch_private.compiled_in_place(module)


def workers():
    loader = DataLoader([0], num_workers=1, persistent_workers=True)
    torch_private.set_persistent_workers(loader, "running")
    return torch_private.persistent_workers(loader), hasattr(DataLoader([0]), "_iterator")


def job_store():
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        torch_private.job_store().set("key", "value")
        return torch_private.job_store().get("key")
    finally:
        torch.distributed.destroy_process_group()


def buffers():
    return list(torch_private.buffer_table(nn.BatchNorm1d(1, track_running_stats=False)))


SAME, REFUSED = object(), object()
# For each name: a use of it, the result, and the result without the name.
USES = {
    "_version": (versions, (True, False), SAME),
    "_foreach_norm": (lambda: torch_private.norms_of_each([torch.tensor([3.0, -4.0])], 1)[0].item(), 7, SAME),
    "_foreach_copy_": (lambda: updated(torch_private.copy_each), [2, 2, 3], SAME),
    "_foreach_add_": (lambda: updated(torch_private.add_each), [3, 3, 4], SAME),
    "_execution_engine": (order_of_callbacks, ["last hook", "end"], REFUSED),
    "_buffers": (buffers, ["running_mean", "running_var", "num_batches_tracked"], REFUSED),
    "_compiled_call_impl": (compiled_in_place, True, False),
    "_iterator": (workers, ("running", True), (None, True)),
    "_dataset": (lambda: torch_private.dataset_behind(iter(DataLoader([5]))), [5], None),
    "_get_default_store": (job_store, b"value", REFUSED),
}


@pytest.mark.parametrize("name", USES)
def test_a_private_name_works_and_can_be_done_without(name, monkeypatch):
    use, expected, without = USES[name]
    found = []

    def watching(owner, attribute):
        value = getattr(owner, attribute)
        found.append(attribute)
        return value

    monkeypatch.setattr(torch_private, "_find", watching)
    assert use() == expected
    assert name in found
    monkeypatch.setattr(torch_private, "_find", lambda owner, key: getattr(owner, "gone" if key == name else key))
    if without is REFUSED:
        with pytest.raises(pathkernel.PathKernelError, match=name):
            use()
    else:
        assert use() == (expected if without is SAME else without)


def test_wrappers_and_losses_are_recognised():
    class Smoothed(nn.CrossEntropyLoss): ...

    module = nn.Identity()
    assert torch_private.inside_compiled(torch.compile(module, backend="eager")) is module
    assert torch_private.inside_compiled(nn.Sequential(module)) is None
    assert [torch_private.is_loss(each) for each in (nn.MSELoss(), Smoothed(), module)] == [True, True, False]


def private_names_of_torch():
    owners = torch.Tensor, nn.Linear(1, 1), DataLoader([0]), torch.optim.SGD([torch.zeros(1)])
    names = {name for owner in owners for name in dir(owner)} | {"_orig_mod", "_input_metadata"}
    names.remove("_indices")  # a Hugging Face dataset has one too
    return {name for name in names if name.startswith("_") and not name.endswith("__")}


def offences(source):
    private = private_names_of_torch()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            found = re.search(r"^(from|import) torch\b.*[ .]_[^_]", ast.unparse(node))
        elif isinstance(node, ast.Attribute):
            through_torch = re.fullmatch(r"(torch|nn|F|dist)(\.\w+)*\.(_[^_]\w*|ops)", ast.unparse(node))
            is_own = isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")
            found = through_torch or (not is_own and (node.attr in private or node.attr.startswith("_saved_")))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            found = node.value in private or re.fullmatch(r"_saved_\w*|\w+Backward\d|.*AccumulateGrad", node.value)
        else:
            found = False
        if found:
            yield ast.unparse(node)


@pytest.mark.parametrize(
    "line",
    [
        "from torch.utils._pytree import tree_leaves",
        "from torch.nn.modules.loss import _Loss",
        "torch._foreach_add_(a, b)",
        "torch.ops.aten.mm",
        "nn.modules.batchnorm._NormBase",
        "tensor._version",
        "getattr(module, '_buffers')",
        "node._saved_eps",
        "node.name() == 'MmBackward0'",
    ],
)
def test_the_search_finds_private_names(line):
    assert list(offences(line))


def test_no_private_name_of_torch_stands_elsewhere():
    files = [path for path in SOURCE.rglob("*.py") if path.name != "torch_private.py"]
    assert [(path.name, each) for path in files for each in offences(path.read_text(encoding="utf-8"))] == []
