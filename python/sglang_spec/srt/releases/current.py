"""The names of the installed release's module."""

from typing import TYPE_CHECKING

from sglang_spec.srt.releases.targets import release_of

if TYPE_CHECKING or release_of().module == "v1_0":
    from sglang_spec.srt.releases.v1_0 import *  # noqa: F403
else:
    from sglang_spec.srt.releases.v0_5 import *  # noqa: F403
