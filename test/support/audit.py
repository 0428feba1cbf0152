"""Checks each SGLang name that we hook, override or import, in the installed release or another."""

import argparse
import ast
import importlib.util
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import sglang_spec
from sglang_spec.srt.patches import patches_for
from sglang_spec.srt.releases import version
from sglang_spec.srt.releases.targets import RELEASES, release_of
from support.sources import Sources, parameters

_PACKAGE = Path(sglang_spec.__file__).parent


def installed() -> Sources:
    spec = importlib.util.find_spec("sglang")
    assert spec is not None
    return Sources(Path(next(iter(spec.submodule_search_locations or ()))).parent)


def names_in_use(pinned: Sources, pin: str) -> dict[str, str]:
    """Each name, with how we use it. `pinned`, of version `pin`, tells which methods override."""
    uses: dict[str, str] = {}
    others = {release.module for release in RELEASES.values()} - {release_of(pin).module}
    for file in sorted(f for f in _PACKAGE.glob("srt/**/*.py") if f.stem not in others):
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
        imported = {
            alias.asname or alias.name: f"{node.module}.{alias.name}"
            for node in nodes
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("sglang.")
            for alias in node.names
        }
        uses |= dict.fromkeys(imported.values(), "imported")
        for node in (node for node in nodes if isinstance(node, ast.ClassDef)):
            for base in filter(None, (imported.get(ast.unparse(base)) for base in node.bases)):
                methods = (f"{base}.{m.name}" for m in node.body if isinstance(m, ast.FunctionDef))
                uses |= dict.fromkeys(filter(pinned.find, methods), "overridden")
    return uses | {patch.target: "hooked" for patch in patches_for(pin)}


def _takes(hook: ast.AST, target: ast.AST) -> bool:
    """Whether the hook can be called with the original, and then all that the target takes."""
    functions = ast.FunctionDef | ast.AsyncFunctionDef
    if not (isinstance(hook, functions) and isinstance(target, functions)):
        return False
    ours, theirs = hook.args, target.args
    named = len(ours.args) - 1
    if named - len(ours.defaults) > len(theirs.args):
        return False
    keywords = {a.arg for a in theirs.kwonlyargs} - {a.arg for a in ours.kwonlyargs}
    return bool(ours.kwarg or ((ours.vararg or named >= len(theirs.args)) and not keywords))


def problems(release: Sources, pinned: Sources, pin: str) -> Iterator[str]:
    ours = Sources(_PACKAGE.parent)
    for name, use in sorted(names_in_use(pinned, pin).items()):
        now, before = release.find(name), pinned.find(name)
        if now is None:
            yield f"{name} ({use}) is missing"
        elif before and parameters(now[1]) != parameters(before[1]):
            yield f"{name} ({use}) takes ({parameters(now[1])}), not ({parameters(before[1])})"
    for patch in patches_for(pin):
        hook, target = ours.find(patch.hook.replace(":", ".")), release.find(patch.target)
        if target and not (hook and _takes(hook[1], target[1])):
            yield f"{patch.hook} cannot take the arguments of {patch.target}"


def _download(folder: str) -> Path:
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    if subprocess.run([*pip, "--dest", folder, "sglang"]).returncode:
        raise SystemExit("pip could not download SGLang. Give the path of a wheel instead.")
    return next(Path(folder).glob("*.whl"))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", nargs="?", help="`newest`, or a wheel (default: as installed).")
    choice, pinned, pin = parser.parse_args(argv).release, installed(), version.release()
    with tempfile.TemporaryDirectory() as folder:
        wheel = _download(folder) if choice == "newest" else choice and Path(choice)
        if wheel and not zipfile.is_zipfile(wheel):
            parser.error(f"{wheel} is not a wheel")
        release = Sources(wheel) if wheel else pinned
        if wheel and (known := RELEASES.keys() & wheel.stem.split("-")):
            pinned, pin = release, known.pop()
        found, names = list(problems(release, pinned, pin)), names_in_use(pinned, pin)
    title = wheel.name if wheel else "installed"
    print(*found, f"{title}: {len(names)} names, {len(found)} problems", sep="\n")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
