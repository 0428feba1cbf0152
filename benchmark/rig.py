"""The servers and prompts that the experiments in `figures.py` share."""

import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sglang_spec.cli import cores, launch, models, prompts
from sglang_spec.cli.bench import table
from sglang_spec.cli.bench.arms import Arm, Endpoint
from sglang_spec.cli.bench.results import Results
from sglang_spec.cli.bench.runner import Benchmark
from sglang_spec.cli.bench.sample import SampleSettings, sample
from sglang_spec.cli.generate import Request
from sglang_spec.cli.load import Load
from sglang_spec.cli.servers import HOST, Server, free_port

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))
from support.relay import Relay


class Rig:
    """A target that can reach its drafter directly or through a relay, and a plain server."""

    def __init__(
        self, file: Path, out: Path, repeats: int, seed: int, *, shared: bool = False
    ) -> None:
        self.out, self.repeats, self.seed = out, repeats, seed
        self.pool = prompts.read_prompts(file)
        own = cores.choose(*[cores.allowed_cpus() if shared else None] * 2)
        self.setup = launch.Launch(
            models.DEFAULT_MODEL, models.DEFAULT_DRAFT_MODEL, own, out / "logs"
        )
        self.tokenizer = models.Tokenizer(self.setup.model)
        self.relay = Relay(int(self.setup.link.rpartition(":")[2]))
        self.spare_link = f"zmq://{HOST}:{free_port()}"  # for a scripted drafter
        self.links = f"zmq://{HOST}:{self.relay.port},{self.spare_link}"
        self.target = Endpoint.of("target", self.setup.target(self.links))
        self.drafter = Endpoint.of("drafter", self.setup.drafter())
        self.plain = Endpoint.of("plain", self.setup.plain())

    @contextlib.contextmanager
    def running(self, *endpoints: Endpoint) -> Iterator[None]:
        servers: list[Server] = [e.server for e in endpoints if e.server]
        with launch.supervising(servers):
            launch.bring_up(servers)
            yield

    def requests(self, count: int, tokens: int, **sampling: Any) -> list[Request]:
        """From each task in turn."""
        return sample(
            self.pool, count, self.tokenizer.encode, SampleSettings(self.seed, tokens, **sampling)
        )

    def baseline(self) -> Arm:
        return Arm("plain", "baseline", self.plain, [self.drafter])

    def arm(self, name: str, round_trip_ms: float = 0, **settings: object) -> Arm:
        def before() -> None:
            self.relay.heal()
            self.relay.round_trip_s = round_trip_ms / 1000

        return Arm(name, "variant", self.target, [self.drafter], settings, before=before)

    def run(
        self,
        name: str,
        arms: Sequence[Arm],
        requests: Sequence[Request],
        loads: Sequence[Load] = (Load(),),
        **options: Any,
    ) -> Results:
        options = {"repeats": self.repeats, "warm_cache": True, "idle_s": 0} | options
        notes: Mapping[str, object] = {"experiment": name, "seed": self.seed}
        output = self.out / f"{name}.json"
        results = Benchmark(arms, loads, requests, output=output, notes=notes, **options).run()
        table.show(results, counters=False)
        return results
