"""What a benchmark compares."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Self

from sglang_spec.cli.bench.results import Kind
from sglang_spec.cli.client import Client
from sglang_spec.cli.servers import Server


@dataclasses.dataclass(frozen=True, eq=False)
class Endpoint:
    """A server under its name in the results."""

    name: str
    client: Client
    server: Server | None = None  # if it is on this machine and ours

    @classmethod
    def of(cls, name: str, server: Server | str) -> Self:
        """From a URL, or a Server, which the benchmark starts and stops unless it is running."""
        if isinstance(server, str):
            return cls(name, Client(server))
        return cls(name, Client(server.url), server)


@dataclasses.dataclass(frozen=True, eq=False)
class Arm:
    """A server in one configuration. Settings that it does not name are as they were at launch."""

    name: str
    kind: Kind
    endpoint: Endpoint
    drafters: Sequence[Endpoint] = ()
    settings: Mapping[str, object] = dataclasses.field(default_factory=dict)
    drafter_settings: Mapping[str, object] = dataclasses.field(default_factory=dict)
    before: Callable[[], object] | None = None  # called ahead of each run, say to set a delay
    wait_for_drafter: bool = True

    @property
    def endpoints(self) -> list[Endpoint]:
        return [*self.drafters, self.endpoint]

    @property
    def needs_drafter(self) -> bool:
        paused = "paused" in (self.settings.get("state"), self.drafter_settings.get("state"))
        return self.kind == "variant" and self.wait_for_drafter and not paused
