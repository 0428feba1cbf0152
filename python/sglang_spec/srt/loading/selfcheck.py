"""Applies every patch to the installed SGLang, and prints what it found as JSON."""

import json
from typing import get_args

import torch
from sglang.srt.platforms import current_platform

from sglang_spec.cpu import machine, native
from sglang_spec.srt import register
from sglang_spec.srt.cpu import platform
from sglang_spec.srt.patches.patch import Process, Scope
from sglang_spec.srt.releases import version


def main() -> None:
    on_cpu = platform.is_active()
    failed = [t for process in get_args(Process) for t in register.apply(get_args(Scope), process)]
    report = {
        "sglang": version.installed(),
        "supported": version.is_supported(),
        "failed_patches": failed,
        "platform": "cpu" if on_cpu else current_platform.device_name,
        "kernels": native.library().name if on_cpu and native.usable_builds() else None,
        "threads": machine.usable_cores() if on_cpu else torch.get_num_threads(),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
