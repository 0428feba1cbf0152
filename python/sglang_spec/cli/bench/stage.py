"""Gets the servers into the state that a run needs, and leaves them as they were found."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence

from sglang_spec.cli import launch, load
from sglang_spec.cli.bench.arms import Arm, Endpoint
from sglang_spec.cli.bench.results import Kind, ServerInfo, shareable, shareable_flags
from sglang_spec.cli.errors import CommandError
from sglang_spec.cli.generate import Request
from sglang_spec.cli.terminal import progress, say


class StagedServer:
    """A server that is up, and what we have done to it since we found it."""

    def __init__(self, endpoint: Endpoint, info: ServerInfo) -> None:
        self.warmed_up: set[Kind] = set()  # paused, a target uses other code
        self._name, self._client = endpoint.name, endpoint.client
        self._found: Mapping[str, object] = {}
        self._touched: dict[str, object] = {}  # the settings that we have set, as they now are
        self._cached: set[str] = set()
        server = endpoint.server
        model = server.model if server else self._client.model_info().get("model_path", "")
        info.model = shareable(model)
        if status := self._client.status():
            self._found = status.settings
            info.version, info.hardware = status.version, shareable(status.hardware)
        if server:
            info.flags, info.cores = shareable_flags(server.flags), list(server.cores or ())

    def configure(self, settings: Mapping[str, object]) -> None:
        """Those that it does not name go back to what they were."""
        if unknown := settings.keys() - self._found.keys():
            raise CommandError(f"{self._name} has no setting {min(unknown)} on its /spectre.")
        # Only ours go back, since the operator may meanwhile have tightened `remote`. They are
        # noted first, so that they are undone even if we are interrupted in the call.
        self._touched = {**{name: self._found[name] for name in self._touched}, **settings}
        if self._touched:
            self._client.configure(self._touched)

    def flush(self) -> None:
        """Empties the prefix cache, and a target's memory of its answers."""
        self._client.flush_cache()
        self._cached.clear()

    def cache(self, requests: Sequence[Request]) -> None:
        """A target that would draft from its earlier answers must first forget them."""
        memory = {**self._found, **self._touched}.get("memory", "off")
        salted = any((request.chat or request.native).get("cache_salt") for request in requests)
        if memory == "shared" or (memory == "salted" and salted):
            self.flush()
        if missing := [request for request in requests if request.name not in self._cached]:
            with progress(f"Prefilling {len(missing)} prompts on {self._name}"):
                load.prefill(self._client, missing)
            self._cached.update(request.name for request in missing)


class Stage:
    def __init__(self, arms: Sequence[Arm], *, low_memory: bool, idle_s: float) -> None:
        self.up: dict[Endpoint, StagedServer] = {}
        self.servers: dict[str, ServerInfo] = {}
        self._arms = arms
        self._low_memory = low_memory
        self._idle_s = idle_s
        self._endpoints = list(dict.fromkeys(e for arm in arms for e in arm.endpoints))
        self._ours = {e: e.server for e in self._endpoints if e.server and not e.server.running}

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        with launch.supervising(list(self._ours.values())):
            try:
                if not self._low_memory:
                    self._keep_up(self._endpoints)
                    # A refused setting should cost seconds, not the runs that come before it.
                    for arm in self._arms:
                        self._configure(arm)
                yield
                self._measure_idle(list(self.up))
            finally:
                for endpoint in self.up.keys() - self._ours.keys():
                    try:
                        self.up[endpoint].configure({})
                    except CommandError as error:
                        say(f"Could not restore {endpoint.name}'s settings: {error}", stderr=True)

    def prepare(self, arm: Arm, like: Request) -> None:
        if self._low_memory:
            self._keep_up(arm.endpoints)
        self._configure(arm)
        if arm.before:
            arm.before()
        if arm.needs_drafter:
            arm.endpoint.client.wait_for_drafter()
        if arm.kind not in self.up[arm.endpoint].warmed_up:
            with progress(f"Warming up {arm.endpoint.name}"):
                load.warm_up(arm.endpoint.client, like)
            self.up[arm.endpoint].warmed_up.add(arm.kind)

    def after_run(self, arm: Arm) -> None:
        for endpoint in arm.endpoints:
            if server := endpoint.server:
                if endpoint in self._ours and arm.needs_drafter:
                    server.check_alive()
                info = self.servers[endpoint.name]
                info.resident_bytes = max(info.resident_bytes or 0, server.resident_bytes())

    def _keep_up(self, endpoints: Sequence[Endpoint]) -> None:
        """Stops our other servers first."""
        spare = [e for e in self.up if e in self._ours and e not in endpoints]
        self._measure_idle([e for e in spare if self.servers[e.name].idle_cores is None])
        for endpoint in spare:
            self._ours[endpoint].stop()
            del self.up[endpoint]
        new = [endpoint for endpoint in endpoints if endpoint not in self.up]
        launch.bring_up([self._ours[endpoint] for endpoint in new if endpoint in self._ours])
        for endpoint in new:
            info = self.servers.setdefault(endpoint.name, ServerInfo(""))
            self.up[endpoint] = StagedServer(endpoint, info)

    def _configure(self, arm: Arm) -> None:
        self.up[arm.endpoint].configure(arm.settings)
        for drafter in arm.drafters:
            self.up[drafter].configure(arm.drafter_settings)

    def _measure_idle(self, endpoints: Sequence[Endpoint]) -> None:
        servers = {e.name: e.server for e in endpoints if e.server and e.server.running}
        if servers and self._idle_s:
            time.sleep(self._idle_s / 4)  # the last request's tidying up is not idling
            before = {name: server.cpu_seconds() for name, server in servers.items()}
            time.sleep(self._idle_s)
            for name, server in servers.items():
                used = server.cpu_seconds() - before[name]
                self.servers[name].idle_cores = max(0, used) / self._idle_s
