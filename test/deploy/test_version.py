"""What is deployed follows pyproject.toml."""

import contextlib
import importlib.metadata
import re
import tomllib

import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from .manifests import learning, render
from .tools import CHART, DEPLOY, ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
VERSION = PROJECT["version"]
GPU_IMAGE = DEPLOY / "docker/gpu.Dockerfile"


def test_the_chart_and_its_images_have_the_version_of_the_package():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert (chart["version"], chart["appVersion"]) == (VERSION, VERSION)
    pods = render(learning()).pods().values()
    assert {pod["spec"]["containers"][0]["image"] for pod in pods} == {f"sglang-spec:{VERSION}"}


def test_every_tag_of_our_images_that_a_file_shows_is_that_version():
    files = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *DEPLOY.glob("docker/*")]
    tag = re.compile(r"sglang-spec(?:-cpu)?(?::|, newTag: )(\d[\w.]*\w)")
    texts = (file.read_text() for file in [*files, *DEPLOY.glob("**/*.yaml")])
    assert {found for text in texts for found in tag.findall(text)} == {VERSION}


def brought_by(package):
    """The names of all that installing it brings, with no extras."""
    found, waiting = set(), [package]
    while waiting:
        for needed in map(Requirement, importlib.metadata.requires(waiting.pop()) or ()):
            name = canonicalize_name(needed.name)
            if name not in found and (not needed.marker or needed.marker.evaluate({"extra": ""})):
                found.add(name)
                with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                    waiting.append(importlib.metadata.distribution(name).name)
    return found


def test_both_images_can_train():
    assert '"/src[train]"' in (DEPLOY / "docker/cpu.Dockerfile").read_text()
    # The other installs no dependencies by itself.
    (command,) = re.findall(r"pip install (.*?)&&", GPU_IMAGE.read_text(), re.DOTALL)
    named = set(command.replace('"', "").split())
    present, train = brought_by("sglang") | {"sglang"}, PROJECT["optional-dependencies"]["train"]
    ours = {
        text for text in [*PROJECT["dependencies"], *train] if Requirement(text).name not in present
    }
    theirs = {name for text in train for name in brought_by(Requirement(text).name)} - present
    assert "accelerate" in theirs
    assert ours | theirs <= named
