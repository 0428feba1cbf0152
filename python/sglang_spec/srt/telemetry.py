"""Publishes `Stats` on SGLang's /metrics, on the status route, and in the log."""

import itertools
import logging
import os
import time
from pathlib import Path
from typing import Any

from sglang.srt.runtime_context import get_observability

from sglang_spec import __version__
from sglang_spec.config.live import settings_of
from sglang_spec.config.metrics import MAX_PEER_LABELS, METRICS, Metric
from sglang_spec.config.options import Options
from sglang_spec.policy.stats import Key, Stats
from sglang_spec.srt.cpu import platform

logger = logging.getLogger(__name__)
EXPORT_PERIOD_S = 0.25
LOG_PERIOD_S = 30.0


class Telemetry:
    def __init__(self, stats: Stats, options: Options, *, leader: bool) -> None:
        self.stats = stats
        self._metrics = {m.name: m for m in METRICS if m.role in (None, options.role)}
        self._exported: dict[Key, float] = {}
        self._export_at = self._log_at = 0.0
        self._peers: set[str] = set()
        self._complaints: dict[str, str] = {}
        self._line = ""
        self._series: dict[str, Any] = {}
        for metric in self._metrics.values():
            # A series that starts at 0 shows its first increase.
            if metric.kind == "counter" and None not in metric.labels.values():
                for values in itertools.product(*(v or () for v in metric.labels.values())):
                    stats.count(metric.name, *values, by=0)
            if leader and get_observability().enable_metrics:
                by_peer = metric.kind == "gauge" and None in metric.labels.values()
                self._series[metric.name] = None if by_peer else _create(metric)
        self._peer_gauges = _PeerGauges()
        self._versions: set[Key] = set()

    def peer_label(self, name: str) -> str:
        if len(self._peers) < MAX_PEER_LABELS:
            self._peers.add(name)
        return name if name in self._peers else "other"

    def forget_peer(self, name: str) -> None:
        """Drops a drafter's series, so that the next one can have its place."""
        self._peers.discard(name)
        self._drop({key for key in self.stats.gauges if key[1:] in ((name,), ("other",))})

    def note_versions(self, peers: dict[str, str]) -> None:
        """Of all that are connected. An early release, or another program, tells none."""
        versions: set[Key] = {("build_info", "", __version__)}
        for peer, version in itertools.islice(peers.items(), MAX_PEER_LABELS):
            versions.add(("build_info", peer or "unnamed", version or "unknown"))
        if gone := self._versions - versions:
            self._drop(gone)
        self._versions = versions
        self.stats.gauges |= dict.fromkeys(versions, 1)

    def _drop(self, keys: set[Key]) -> None:
        for key in keys:
            self.stats.gauges.pop(key, None)
        self._exported = {k: v for k, v in self._exported.items() if self._series[k[0]]}
        self._peer_gauges.clear()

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
        if not self._series:
            return
        for key, value in (*self.stats.counters.items(), *self.stats.gauges.items()):
            if value != self._exported.get(key):
                metric, series = self._metrics[key[0]], self._series[key[0]]
                series = series.labels(*key[1:]) if series and key[1:] else series
                if series is None:
                    self._peer_gauges.set(metric, key[1:], value)
                elif metric.kind == "counter":
                    series.inc(value - self._exported.get(key, 0))
                else:
                    series.set(value)
                self._exported[key] = value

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


class _PeerGauges:
    """SGLang's processes share metrics through files, from which no series can be removed. So
    those of peers, who come and go, have a file of their own that can be begun again."""

    def __init__(self) -> None:
        folder = os.environ.get("PROMETHEUS_MULTIPROC_DIR", "")
        self._path = Path(folder, f"gauge_livemostrecent_peers{os.getpid()}.db")
        self._file: Any = None

    def set(self, metric: Metric, labels: Key, value: float) -> None:
        from prometheus_client.mmap_dict import MmapedDict, mmap_key

        self._file = self._file or MmapedDict(str(self._path))  # type: ignore[no-untyped-call]
        name = metric.exposed_name
        key = mmap_key(name, name, list(metric.labels), list(labels), metric.help)
        self._file.write_value(key, value, time.time())

    def clear(self) -> None:
        if self._file:
            self._file.close()
            self._path.unlink()
            self._file = None


def _create(metric: Metric) -> Any:
    # The library picks its mode on import, which must follow SGLang's multiprocess set-up.
    import prometheus_client

    declaration = (metric.exposed_name, metric.help, list(metric.labels))
    if metric.kind == "counter":
        return prometheus_client.Counter(*declaration)
    return prometheus_client.Gauge(*declaration, multiprocess_mode="mostrecent")
