import ast
from collections import Counter
from pathlib import Path

import pathkernel


def test_no_class_name_stands_for_two_things():
    modules = [ast.parse(path.read_text("utf-8")) for path in Path(pathkernel.__file__).parent.rglob("*.py")]
    names = Counter(node.name for module in modules for node in module.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
