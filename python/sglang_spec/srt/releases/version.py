"""The SGLang releases whose internals our patches are tested against."""

from importlib.metadata import version

SUPPORTED = ("0.5.23", "1.0.1")


def installed() -> str:
    return version("sglang")


def release() -> str:
    """Without the name of the build."""
    return installed().partition("+")[0]


def is_supported() -> bool:
    return release() in SUPPORTED


def requirement() -> str:
    return " or ".join(f"sglang=={name}" for name in SUPPORTED)
