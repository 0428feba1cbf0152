"""Which of a drafter's LoRA adapters drafts for which target."""

# An adapter with such a name is hidden from the drafter's users as soon as it is loaded.
PREFIX = "draft-"
ANY_TARGET = ""
NEEDS_ADMIN = (
    "needs a launch with --admin-api-key: otherwise any client could load the adapter under "
    "another name, and read what it has learnt."
)


def by_target(text: str) -> dict[str, str]:
    """Reads `[TARGET=]NAME[,...]`. A target with no name after it gets the base weights."""
    names: dict[str, str] = {}
    for item in filter(str.strip, text.split(",")):
        target, _, name = map(str.strip, item.rpartition("="))
        if names.setdefault(target, name) != name:
            raise ValueError(f"expected one adapter for {target or 'all targets'!r}, got two")
    return names


def names_in(text: str) -> set[str]:
    return set(by_target(text).values()) - {""}


def parse_adapters(text: str) -> str:
    return ",".join(
        f"{target}={name}" if target else name for target, name in by_target(text).items()
    )
