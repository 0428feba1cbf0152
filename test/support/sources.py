"""Finds definitions in a release's source without importing it, as it may not be installable.

griffe skips a package's folders that have no `__init__.py`, and `sglang/srt` is one.
"""

import ast
import zipfile
from collections.abc import Iterator
from pathlib import Path

Found = tuple[str, ast.AST]  # the module that defines it, and the definition


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for node in body:
        if isinstance(node, ast.If | ast.Try):
            yield from _statements([*node.body, *node.orelse])
        else:
            yield node


class Sources:
    def __init__(self, root: Path) -> None:
        """`root` is a wheel, or a folder that holds packages."""
        self._root: Path | zipfile.Path = root if root.is_dir() else zipfile.Path(root)
        self._modules: dict[str, ast.Module | None] = {}

    def module(self, name: str) -> ast.Module | None:
        if name not in self._modules:
            stem = name.replace(".", "/")
            files = (self._root / f"{stem}.py", self._root / f"{stem}/__init__.py")
            file = next((file for file in files if file.exists()), None)
            self._modules[name] = None if file is None else ast.parse(file.read_bytes())
        return self._modules[name]

    def find(self, dotted: str) -> Found | None:
        """Follows imports and base classes."""
        if tree := self.module(dotted):
            return dotted, tree
        owner, _, name = dotted.rpartition(".")
        found = self.find(owner) if owner else None
        return found and self._member(*found, name)

    def _member(self, module: str, owner: ast.AST, name: str) -> Found | None:
        body = list(_statements(getattr(owner, "body", [])))
        # A class may be rebuilt under its own name later on.
        for node in sorted(body, key=lambda node: not hasattr(node, "name")):
            targets = getattr(node, "targets", None) or [getattr(node, "target", None)]
            if name in (getattr(node, "name", None), *(getattr(t, "id", None) for t in targets)):
                return module, node
        for node in body:
            for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                if (alias.asname or alias.name) in (name, "*"):
                    origin = self._origin(module, node)
                    wanted = name if alias.name == "*" else alias.name
                    if origin != module and (found := self.find(f"{origin}.{wanted}")):
                        return found
        bases = (self.find(f"{module}.{ast.unparse(b)}") for b in getattr(owner, "bases", ()))
        return next(filter(None, (self._member(*base, name) for base in bases if base)), None)

    def _origin(self, module: str, node: ast.stmt) -> str:
        assert isinstance(node, ast.ImportFrom)
        if not node.level:
            return node.module or ""
        is_package = (self._root / f"{module.replace('.', '/')}/__init__.py").exists()
        package = module.rsplit(".", node.level - is_package)[0]
        return f"{package}.{node.module}" if node.module else package


def parameters(node: ast.AST) -> str | None:
    """Of a function: its parameters' names and order, and which have defaults."""
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return None
    args = node.args
    names = [arg.arg for arg in (*args.posonlyargs, *args.args)]
    required = len(names) - len(args.defaults)
    names[required:] = [f"{name}=" for name in names[required:]]
    names += ["*"] * bool(args.vararg or args.kwonlyargs)
    keywords = zip(args.kwonlyargs, args.kw_defaults, strict=True)
    names += [arg.arg + "=" * bool(default) for arg, default in keywords]
    return ", ".join(names + ["**"] * bool(args.kwarg))
