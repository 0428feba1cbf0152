"""Applies the patches in `patches/`, and checks that each took hold."""

import pkgutil
from collections.abc import Collection

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from sglang_spec.config.declare import ConfigError
from sglang_spec.srt.patches import patches_for
from sglang_spec.srt.patches.patch import Process, Scope
from sglang_spec.srt.releases import version

_requested: set[tuple[str, str]] = set()


def apply(scopes: Collection[Scope], process: Process) -> list[str]:
    """Returns the targets that could not be patched; SGLang itself only logs those."""
    patches = [
        p for p in patches_for(version.release()) if p.scope in scopes and p.process == process
    ]
    failed = set()
    for patch in patches:
        if (patch.target, patch.hook) in _requested:
            continue
        try:
            hook = pkgutil.resolve_name(patch.hook)
        except (ImportError, AttributeError):
            failed.add(patch.target)
            continue
        if patch.target in HookRegistry._patched:
            # Another plugin was there first, and `apply_hooks` would skip this target.
            HookRegistry._apply_target(patch.target, [(HookType.AROUND, hook, None)])
        else:
            HookRegistry.register(patch.target, hook, HookType.AROUND)
        _requested.add((patch.target, patch.hook))
    HookRegistry.apply_hooks()
    return sorted(failed | {p.target for p in patches if p.target not in HookRegistry._patched})


def require(scopes: Collection[Scope], process: Process) -> None:
    if failed := apply(scopes, process):
        raise ConfigError(
            f"sglang-spec could not hook {', '.join(failed)}. "
            f"Install an unmodified {version.requirement()}."
        )
