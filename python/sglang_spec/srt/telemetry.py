"""Publishes `Stats` on SGLang's /metrics, on the status route, and in the log."""

import itertools
import logging
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sglang.srt.runtime_context import get_observability

from sglang_spec import __version__
from sglang_spec.config.live import settings_of
from sglang_spec.config.metrics import MAX_PEER_LABELS, METRICS
from sglang_spec.config.options import Options
from sglang_spec.policy.stats import Key, Stats
from sglang_spec.srt.cpu import platform

logger = logging.getLogger(__name__)
EXPORT_PERIOD_S = 0.25
LOG_PERIOD_S = 30.0
_BY_NAME = {metric.name: metric for metric in METRICS}


class Telemetry:
    def __init__(self, stats: Stats, options: Options, *, leader: bool) -> None:
        self.stats = stats
        self._export_at = self._log_at = 0.0
        self._peers: set[str] = set()
        self._complaints: dict[str, str] = {}
        self._line = ""
        own = [metric for metric in METRICS if metric.role in (None, options.role)]
        self._unset: dict[Key, float] = {
            (metric.name,): 0 for metric in own if metric.kind == "gauge" and not metric.labels
        }
        for metric in own:
            # A series that starts at 0 shows its first increase.
            if metric.kind == "counter" and None not in metric.labels.values():
                for values in itertools.product(*(v or () for v in metric.labels.values())):
                    stats.count(metric.name, *values, by=0)
        self._publishes = leader and get_observability().enable_metrics
        self._counters, self._gauges = _MetricsFile("counter"), _MetricsFile("gauge_mostrecent")

    def peer_label(self, name: str) -> str:
        if len(self._peers) < MAX_PEER_LABELS:
            self._peers.add(name)
        return name if name in self._peers else "other"

    def forget_peer(self, name: str) -> None:
        """Drops a drafter's series, so that the next one can have its place."""
        self._peers.discard(name)
        for key in [key for key in self.stats.gauges if key[1:] in ((name,), ("other",))]:
            del self.stats.gauges[key]

    def note_versions(self, peers: dict[str, str]) -> None:
        """Of all that are connected. An early release, or another program, tells none."""
        gauges = self.stats.gauges
        for key in [key for key in gauges if key[0] == "build_info"]:
            del gauges[key]
        gauges["build_info", "", __version__] = 1
        for peer, version in itertools.islice(peers.items(), MAX_PEER_LABELS):
            gauges["build_info", peer or "unnamed", version or "unknown"] = 1

    def is_due(self, now: float) -> bool:
        return now >= self._export_at

    def export(self, now: float, options: Options, line: str) -> None:
        """`line` goes to the log now and then, if it has changed."""
        self._export_at = now + EXPORT_PERIOD_S
        for state in ("on", "paused", "shadow"):
            self.stats.gauges["state", state] = float(options.state == state)
        if now >= self._log_at and line != self._line:
            self._log_at, self._line = now + LOG_PERIOD_S, line
            logger.info("sglang-spec: %s", line)
        if self._publishes:
            self._counters.write(self.stats.counters)
            self._gauges.write(self._unset | self.stats.gauges)

    def mention(self, subject: str, news: str, level: int = logging.WARNING) -> None:
        """Logs a peer's trouble once, not each time that it recurs. Its words stay on one line."""
        if self._complaints.get(subject) != news:
            if len(self._complaints) > 1024:
                self._complaints.clear()
            self._complaints[subject] = news
            logger.log(level, "sglang-spec: %s", ascii(f"{subject}: {news}")[1:-1])

    def status(self, options: Options) -> dict[str, Any]:
        return {
            "role": options.role,
            "version": __version__,
            "hardware": platform.describe_hardware(),
            "settings": settings_of(options),
            "counters": {".".join(key): value for key, value in self.stats.counters.items()},
            "estimates": {".".join(key): value for key, value in self.stats.gauges.items()},
        }


class _MetricsFile:
    """One of the files through which SGLang's processes share metrics.

    The library's own classes cannot take a series out of theirs, and peers come and go.
    """

    def __init__(self, kind: str) -> None:
        folder = os.environ.get("PROMETHEUS_MULTIPROC_DIR", "")
        self._path = Path(folder, f"{kind}_spectre{os.getpid()}.db")
        self._file: Any = None
        self._written: dict[Key, float] = {}

    def write(self, values: Mapping[Key, float]) -> None:
        # The library picks its mode on import, which must follow SGLang's multiprocess set-up.
        from prometheus_client.mmap_dict import MmapedDict, mmap_key

        # A new file takes the old one's place once it is whole, so that no scrape misses a series.
        draft = self._path.with_suffix(".new")
        if begins_again := self._file is None or not self._written.keys() <= values.keys():
            if self._file:
                self._file.close()
            self._file, self._written = MmapedDict(str(draft)), {}  # type: ignore[no-untyped-call]
        for key, value in values.items():
            if value != self._written.get(key):
                metric = _BY_NAME[key[0]]
                names = f"sglang_spec_{metric.name}", metric.exposed_name
                series = mmap_key(*names, list(metric.labels), list(key[1:]), metric.help)
                self._file.write_value(series, value, time.time())
                self._written[key] = value
        if begins_again:
            draft.replace(self._path)
