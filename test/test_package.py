import ast
import collections
from pathlib import Path

import sglang_spec

PACKAGE = Path(sglang_spec.__file__).parent


def test_no_class_name_is_defined_twice():
    files = collections.defaultdict(list)
    for file in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ClassDef):
                files[node.name].append(str(file.relative_to(PACKAGE)))
    assert "Planner" in files
    assert {name: where for name, where in files.items() if len(where) > 1} == {}
