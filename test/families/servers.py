"""Launches tiny models. Only the drafter drafts for these targets."""

import contextlib

from support.served import Served, eventually, role

SMALL_POOL = ["--max-total-tokens", "4096", "--max-running-requests", "16"]


def drafter_of(model, link, folder, *flags, **options):
    # While it has users, it drafts only inside their steps, and as much as it likes.
    sharing = ["--spectre-tenant-slowdown", "100", "--no-spectre-draft-priority"]
    flags = [*role("draft", link), *sharing, *SMALL_POOL, *flags]
    return Served(model, flags, log=folder / "drafter.log", **options)


def target_flags(drafter, folder):
    link = drafter.flags[drafter.flags.index("--spectre-listen") + 1]
    ours = ["--spectre-lookup", "off", "--spectre-cost-profile", str(folder / "cost.json")]
    return [*role("target", link), *ours, *SMALL_POOL]


@contextlib.contextmanager
def target_of(model, drafter, folder, *flags, env=None):
    flags = [*target_flags(drafter, folder), *flags]
    with Served(model, flags, log=folder / "target.log", env=env) as server:
        drafter.wait_ready()
        server.wait_ready()
        eventually(server.drafters_up)
        yield server
