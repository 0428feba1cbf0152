"""Two targets and two drafters under load and faults: `python benchmark/soak.py [--tiny]`.

One target talks ZMQ and the other gRPC, each to both drafters. Faults come alone or in bursts.
Exits with 1 if a request fails, an answer changes, a server counts an error, a KV page leaks, or
drafting takes over 5 s to come back. With SGLANG_SPEC_CPU_AS_GPU=1 the servers run a GPU's code.
"""

import argparse
import collections
import contextlib
import itertools
import random
import signal
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))
from sglang_spec.cli import models
from sglang_spec.cli.arguments import count
from sglang_spec.cli.servers import free_port
from sglang_spec.policy.target.drafters import MIN_LEASE_S
from support import surface, tiny_models
from support.relay import Relay
from support.served import CORES, MEDIUM, SMALL, Served, at_once, eventually, role

SCHEMES = ("zmq", "grpc")
FLAGS = ["--max-total-tokens", "2048"]
MAX_RECOVERY_S = 5.0
# In the order in which a burst applies them: a frozen server answers no call.
QUICK = ("pause", "flush", "slow", "partition", "cut")
QUICK += ("nonsense to target", "nonsense to drafter", "freeze")
RESTARTS = ("kill", "terminate")
# These take from ten seconds to a minute, so each comes alone, at even distances.
SLOW = ("target frozen", "kill", "target frozen", "terminate")
SHORTEST_S, LONGEST_S = 0.05, 4.0  # of a burst. A target gives a silent drafter up in between.


class Fault(NamedTuple):
    kind: str
    victim: int  # which of the two drafters, or targets


class Drafter:
    def __init__(self, name: str, model: str, logs: Path) -> None:
        ports = {scheme: free_port() for scheme in SCHEMES}
        self.relays = {scheme: Relay(port) for scheme, port in ports.items()}
        listen = ",".join(f"{scheme}://127.0.0.1:{port}" for scheme, port in ports.items())
        flags = [*role("draft", listen), *FLAGS]
        self.server = Served(model, flags, cores=CORES[-1:], log=logs / f"{name}.log")

    @contextlib.contextmanager
    def suffering(self, fault: str) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for relay in self.relays.values():
                self._disturb_link(fault, relay, undo)
            self._disturb_server(fault, undo)
            yield

    @staticmethod
    def _disturb_link(fault: str, relay: Relay, undo: contextlib.ExitStack) -> None:
        if fault == "partition":
            relay.partition()
            undo.callback(relay.heal)
        elif fault == "slow":
            relay.round_trip_s = 1.0
            undo.callback(setattr, relay, "round_trip_s", 0.0)
        elif fault == "cut":
            relay.cut()
        elif fault.startswith("nonsense"):
            relay.inject("target" if fault.endswith("target") else "drafter")

    def _disturb_server(self, fault: str, undo: contextlib.ExitStack) -> None:
        server = self.server
        if fault == "freeze":
            server.send_signal(signal.SIGSTOP)
            undo.callback(server.send_signal, signal.SIGCONT)
        elif fault == "pause":
            undo.enter_context(server.settings(state="paused"))
        elif fault == "flush":
            server.flush()
        elif fault in RESTARTS:
            if fault == "terminate":
                server.terminate()
                eventually(lambda: not server.running)
            server.stop()
            undo.callback(lambda: server.start().wait_ready())


class Users:
    """Two users who keep asking a target what it once answered with speculation paused."""

    def __init__(self, target: Served) -> None:
        rng = random.Random(0)
        self._target, self.outcomes = target, collections.Counter[str]()
        cases = [surface.random_case(rng) for _ in range(24)]
        with target.settings(state="paused"):
            self._cases = [(case, surface.answer(target, case)) for case in cases]
        self._stop = threading.Event()
        self._threads = [threading.Thread(target=self._ask, args=[n], daemon=True) for n in (0, 1)]
        for thread in self._threads:
            thread.start()

    def _ask(self, seed: int) -> None:
        rng = random.Random(seed)
        while not self._stop.wait(rng.random() / 10):
            case, expected = rng.choice(self._cases)
            try:
                same = surface.answer(self._target, case) == expected
                self.outcomes["same" if same else "changed"] += 1
            except (AssertionError, OSError):
                self.outcomes["failed"] += 1

    def stop(self) -> None:
        self._stop.set()
        for thread in self._threads:
            thread.join()


def recovery_s(targets: list[Served]) -> float:
    """Until every target may use both drafters, and has verified a remote draft again."""

    def verified(status: dict) -> float:
        names = ("source_tokens.remote.", "source_tokens.both.")
        return sum(count for name, count in status["counters"].items() if name.startswith(names))

    def is_back(status: dict, before: float) -> bool:
        return [d["state"] for d in status["drafters"]] == ["up"] * 2 and verified(status) > before

    began = time.monotonic()
    counts = [verified(target.status()) for target in targets]
    for target, before in zip(targets, counts, strict=True):
        eventually(lambda t=target, n=before: is_back(t.status(), n))
    return time.monotonic() - began


def bursts(total: int, most: int, rng: random.Random) -> Iterator[list[Fault]]:
    quick = [Fault(kind, victim) for kind in QUICK for victim in (0, 1)]
    slow = [Fault(kind, n // 2) for n, kind in enumerate(SLOW)]
    done = 0
    while done < total:
        if slow and done >= total * (1 - len(slow) / (len(SLOW) + 1)):
            burst = [slow.pop(0)]
        else:
            size = min(rng.randint(1, most), len(quick), total - done)
            burst = sorted(rng.sample(quick, size), key=quick.index)
        done += len(burst)
        yield burst


def inject(
    burst: list[Fault], targets: list[Served], drafters: list[Drafter], held_s: float
) -> None:
    with contextlib.ExitStack() as stack:
        for kind, victim in burst:
            if kind == "target frozen":
                targets[victim].send_signal(signal.SIGSTOP)
                stack.callback(targets[victim].send_signal, signal.SIGCONT)
                time.sleep(MIN_LEASE_S + 1)
            else:
                stack.enter_context(drafters[victim].suffering(kind))
        time.sleep(held_s)


def soak(targets: list[Served], drafters: list[Drafter], args: argparse.Namespace) -> bool:
    servers, users = [*targets, *(d.server for d in drafters)], at_once(Users, targets)
    rng, began = random.Random(args.seed), time.monotonic()
    recoveries: dict[str, list[float]] = collections.defaultdict(list)
    for burst in bursts(args.faults, args.at_once, rng):
        inject(burst, targets, drafters, SHORTEST_S * (LONGEST_S / SHORTEST_S) ** rng.random())
        back_s = recovery_s(targets)
        for fault in burst:
            recoveries[fault.kind].append(back_s)
        memory = " ".join(f"{server.largest_process_bytes() / 1e6:.0f}" for server in servers)
        at, names = time.monotonic() - began, ", ".join(f"{kind} {n + 1}" for kind, n in burst)
        print(f"{at:5.0f} s  back in {back_s:4.1f} s  MB: {memory}  {names}", flush=True)
    for group in users:
        group.stop()
    for kind, times in recoveries.items():
        median = statistics.median(times)
        print(f"{kind:20} x{len(times):<3} median {median:.1f} s, most {max(times):.1f} s")
    times = list(itertools.chain(*recoveries.values()))
    late = sum(seconds > MAX_RECOVERY_S for seconds in times)
    outcomes = sum((group.outcomes for group in users), collections.Counter[str]())
    errors = sum(server.status()["counters"]["errors"] for server in servers)
    print(f"{len(times)} faults, of which {late} stopped drafting for over {MAX_RECOVERY_S:g} s")
    print(f"Answers: {dict(outcomes)}. Errors that the servers counted: {errors:.0f}")
    for server in servers:
        server.assert_nothing_leaked()
    print("No KV page leaked.")
    return set(outcomes) == {"same"} and not late and not errors


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=count, default=500)
    parser.add_argument("--at-once", type=count, default=8, help="the most faults in a burst")
    parser.add_argument("--model", default=MEDIUM, help="of the targets")
    parser.add_argument("--tiny", action="store_true", help="use small random models for both")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--logs", type=Path, default=Path("build/soak"))
    args = parser.parse_args()
    model, draft_model, own_flags = args.model, SMALL, surface.FLAGS
    if args.tiny:
        model, draft_model = (tiny_models.qwen3(args.logs / f"model-{n}", n) for n in (1, 2))
        # Left to choose, a target does not use a drafter that is no faster than itself.
        own_flags = [*own_flags, "--spectre-verify-budget", "full"]
    else:
        models.download(draft_model)
        models.download(model)
    drafters = [Drafter(f"drafter-{n}", draft_model, args.logs) for n in (1, 2)]
    targets = []
    for scheme in SCHEMES:
        links = ",".join(f"{scheme}://127.0.0.1:{d.relays[scheme].port}" for d in drafters)
        flags = [*role("target", links), *FLAGS, *own_flags]
        targets.append(Served(model, flags, cores=CORES[:1], log=args.logs / f"{scheme}.log"))
    with contextlib.ExitStack() as stack:
        for server in [stack.enter_context(s) for s in (*targets, *(d.server for d in drafters))]:
            server.wait_ready()
        return 0 if soak(targets, drafters, args) else 1


if __name__ == "__main__":
    sys.exit(main())
