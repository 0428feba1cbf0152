"""Gets the servers into the state that a run needs, and leaves them as they were found."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sglang_spec.cli import launch, load
from sglang_spec.cli.bench.arms import Arm, Endpoint
from sglang_spec.cli.bench.results import Kind, ServerInfo, shareable, shareable_flags
from sglang_spec.cli.errors import CommandError
from sglang_spec.cli.generate import Request
from sglang_spec.cli.terminal import progress, say


class Stage:
    def __init__(self, arms: Sequence[Arm], *, low_memory: bool, idle_s: float) -> None:
        self.servers: dict[str, ServerInfo] = {}
        self._arms = arms
        self._low_memory = low_memory
        self._idle_s = idle_s
        self._endpoints = list(dict.fromkeys(e for arm in arms for e in arm.endpoints))
        self._ours = {e: e.server for e in self._endpoints if e.server and not e.server.running}
        # Of each server that is up: its settings as found and as they are, and what it has cached.
        self._found: dict[Endpoint, dict[str, Any]] = {}
        self._changed: dict[Endpoint, dict[str, object]] = {}
        self._cached: dict[Endpoint, set[str]] = {}
        self._warmed_up: dict[Endpoint, set[Kind]] = {}  # paused, a target uses other code

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        with launch.supervising(list(self._ours.values())):
            try:
                if not self._low_memory:
                    self._bring_up(self._endpoints)
                    # A refused setting should cost seconds, not the runs that come before it.
                    for arm in self._arms:
                        self._configure(arm)
                yield
                self._measure_idle(list(self._found))
            finally:
                self._restore()

    def prepare(self, arm: Arm, like: Request) -> None:
        if self._low_memory:
            self._stop([e for e in self._found if e in self._ours and e not in arm.endpoints])
            self._bring_up(arm.endpoints)
        self._configure(arm)
        if arm.before:
            arm.before()
        if arm.needs_drafter:
            arm.endpoint.client.wait_for_drafter()
        if arm.kind not in self._warmed_up[arm.endpoint]:
            load.warm_up(arm.endpoint.client, like)
            self._warmed_up[arm.endpoint].add(arm.kind)

    def flush(self, endpoint: Endpoint) -> None:
        endpoint.client.flush_cache()
        self._cached[endpoint].clear()

    def cache(self, endpoint: Endpoint, requests: Sequence[Request]) -> None:
        if missing := [r for r in requests if r.name not in self._cached[endpoint]]:
            with progress(f"Prefilling {len(missing)} prompts on {endpoint.name}"):
                load.prefill(endpoint.client, missing)
            self._cached[endpoint].update(request.name for request in missing)

    def after_run(self, arm: Arm) -> None:
        for endpoint in arm.endpoints:
            if server := endpoint.server:
                if endpoint in self._ours and arm.needs_drafter:
                    server.check_alive()
                info = self.servers[endpoint.name]
                info.resident_bytes = max(info.resident_bytes or 0, server.resident_bytes())

    def _bring_up(self, endpoints: Sequence[Endpoint]) -> None:
        new = [endpoint for endpoint in endpoints if endpoint not in self._found]
        launch.bring_up([self._ours[endpoint] for endpoint in new if endpoint in self._ours])
        for endpoint in new:
            status, server = endpoint.client.status(), endpoint.server
            model = server.model if server else endpoint.client.model_info().get("model_path", "")
            info = self.servers.setdefault(endpoint.name, ServerInfo(shareable(model)))
            if status:
                info.version, info.hardware = status.version, shareable(status.hardware)
            if server:
                info.flags, info.cores = shareable_flags(server.flags), list(server.cores or ())
            self._found[endpoint] = status.settings if status else {}
            self._changed[endpoint] = {}
            self._cached[endpoint], self._warmed_up[endpoint] = set(), set()

    def _stop(self, endpoints: Sequence[Endpoint]) -> None:
        self._measure_idle([e for e in endpoints if self.servers[e.name].idle_cores is None])
        for endpoint in endpoints:
            self._ours[endpoint].stop()
            del self._found[endpoint]

    def _configure(self, arm: Arm) -> None:
        self._set(arm.endpoint, arm.settings)
        for drafter in arm.drafters:
            self._set(drafter, arm.drafter_settings)

    def _set(self, endpoint: Endpoint, settings: Mapping[str, object]) -> None:
        found, changed = self._found[endpoint], self._changed[endpoint]
        if unknown := settings.keys() - found.keys():
            raise CommandError(f"{endpoint.name} has no setting {min(unknown)} on its /spectre.")
        if settings != changed:
            update = {key: found[key] for key in changed} | dict(settings)
            # Noted first, so that it is undone even if we are interrupted in the call.
            self._changed[endpoint] = update
            endpoint.client.configure(update)
            self._changed[endpoint] = dict(settings)

    def _restore(self) -> None:
        for endpoint in self._found.keys() - self._ours.keys():
            try:
                self._set(endpoint, {})
            except CommandError as error:
                say(f"Could not restore the settings of {endpoint.name}: {error}", stderr=True)

    def _measure_idle(self, endpoints: Sequence[Endpoint]) -> None:
        servers = {e.name: e.server for e in endpoints if e.server and e.server.running}
        if servers and self._idle_s:
            time.sleep(self._idle_s / 4)  # the last request's tidying up is not idling
            before = {name: server.cpu_seconds() for name, server in servers.items()}
            time.sleep(self._idle_s)
            for name, server in servers.items():
                used = server.cpu_seconds() - before[name]
                self.servers[name].idle_cores = max(0, used) / self._idle_s
