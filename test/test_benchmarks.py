import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_every_script_finds_what_it_imports():
    """They take too long to run here, and so would not notice that a module has moved."""
    scripts = sorted(file.stem for file in (ROOT / "benchmark").glob("*.py"))
    assert "soak" in scripts
    code = f"import sys; sys.path[:0] = ['benchmark', 'test']; import {', '.join(scripts)}"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
