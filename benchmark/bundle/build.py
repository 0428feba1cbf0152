"""Packs the GPU checks for a machine that has PyTorch, but neither SGLang nor a network."""

import argparse
import hashlib
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from . import contents, flash_attention

PART_BYTES = 50 * 2**20


def packages(python: str, scratch: Path) -> list[metadata.Distribution]:
    """The installed ones. Of those compiled for another Python, pip gets the same release."""
    libraries = contents.required_by(contents.LIBRARIES, python)
    kept = [package for package in libraries if contents.runs_on(package, python)]
    if pins := [f"{p.name}=={p.version}" for p in libraries if p not in kept]:
        print(f"Fetching the builds for Python {python} of {', '.join(pins)}", flush=True)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        pip += ["--only-binary=:all:", "--python-version", python, "--target", str(scratch)]
        subprocess.run([*pip, *pins], check=True)
    fetched = metadata.distributions(path=[str(scratch)])
    return [*map(metadata.distribution, contents.ENGINES), *kept, *fetched]


def download(wheel: str, scratch: Path) -> Path:
    print(f"Fetching {wheel}", flush=True)
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", str(scratch)]
    subprocess.run([*pip, wheel], check=True)
    return next(scratch.glob("*.whl"))


def pack(
    files: Iterable[tuple[Path, str]], folder: Path, python: str, part_bytes: int = PART_BYTES
) -> list[Path]:
    """Writes `run`, and one archive cut into parts. `run` holds their checksums."""
    folder.mkdir(parents=True, exist_ok=True)
    for stale in folder.glob("part-*"):
        stale.unlink()
    parts, sums = [], []
    with tempfile.TemporaryFile() as whole:
        with tarfile.open(fileobj=whole, mode="w:xz", preset=3, dereference=True) as archive:
            for path, name in files:
                archive.add(path, name)
        whole.seek(0)
        while data := whole.read(part_bytes):
            parts.append(folder / f"part-{len(parts):02}")
            parts[-1].write_bytes(data)
            sums.append(f"{hashlib.sha256(data).hexdigest()}  {parts[-1].name}")
    script = Path(shutil.copy(Path(__file__).with_name("run"), folder))
    fields = {"@SUMS@": "\n".join(sums), "@PYTHON@": python, "@COMMIT@": _commit()}
    for mark, value in fields.items():
        script.write_text(script.read_text().replace(mark, value))
    return parts


def _commit() -> str:
    describe = ["git", "describe", "--always", "--dirty"]
    return subprocess.check_output(describe, cwd=contents.ROOT, text=True).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", help="The machine's (default %(default)s).")
    parser.add_argument("--output", type=Path, default=contents.ROOT / "build/gpu-bundle")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        files = [f for p in packages(args.python, Path(scratch)) for f in contents.files_of(p)]
        files += contents.project_files()
        kernels = Path(scratch, "kernels")
        files += flash_attention.files(download(flash_attention.WHEEL, kernels), kernels)
        print(f"Compressing {len(files)} files, which takes minutes", flush=True)
        for part in pack(files, args.output, args.python):
            print(f"{part}: {part.stat().st_size / 2**20:.1f} MiB")
    print(f"Copy {args.output} to the machine, and start `run` in it.")


if __name__ == "__main__":
    main()
