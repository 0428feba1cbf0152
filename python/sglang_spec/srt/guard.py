"""Keeps an error in speculation's own work from ending the scheduler."""

import contextlib
import logging
from collections.abc import Callable, Iterator

from sglang_spec.policy.stats import Stats

logger = logging.getLogger(__name__)
LOGGED_ERRORS = 8


@contextlib.contextmanager
def survived(stats: Stats, forget: Callable[[], None]) -> Iterator[None]:
    """Drafts are only hints, so it is always safe to `forget` them all and go on."""
    try:
        yield
    except Exception:
        stats.count("errors")
        if stats.counters["errors",] <= LOGGED_ERRORS:
            logger.exception(
                "sglang-spec: an error of ours cost the drafts at hand. Please report it."
            )
        forget()
