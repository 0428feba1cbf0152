"""The register of every change that we make to SGLang.

Each hook wraps its target: it is called with the original, and then the original's arguments.
A launch with no flag of ours gets only the `always` patches, plus the `cpu`, `requests` and
`sampling` ones where stock SGLang could not have started.

Our CPU platform also stands in for modules that cannot run there: see `srt/cpu/stand_in.py` and
`srt/cpu/standalone.py`.
"""

import dataclasses

from sglang_spec.srt.patches import http, scheduler
from sglang_spec.srt.patches.patch import Patch
from sglang_spec.srt.releases.targets import release_of

PATCHES = (*scheduler.PATCHES, *http.PATCHES)


def patches_for(version: str) -> list[Patch]:
    """Those that a release of SGLang needs, with the names that it has for their targets."""
    release, patches = release_of(version), []
    for patch in PATCHES:
        is_for_another = ".releases." in patch.hook and f".{release.module}:" not in patch.hook
        name = patch.target.removeprefix("sglang.srt.")
        if not is_for_another and (target := release.moved.get(name, name)):
            patches.append(dataclasses.replace(patch, target=patch.target.replace(name, target)))
    return patches
