"""Sixteen scripted targets offer one running drafter ten times the requests that it takes.

Reports how evenly it serves them, how many drafts come within a round, and what its own user feels.
"""

import argparse
import dataclasses
import random
import statistics
import threading
import time

from sglang_spec.cli import load, models
from sglang_spec.cli.bench import metrics, tenants
from sglang_spec.cli.client import Client
from sglang_spec.config.access import Access
from sglang_spec.config.address import parse_addresses
from sglang_spec.policy.dispatch import Dispatcher
from sglang_spec.policy.pool import Pool
from sglang_spec.policy.request import Request
from sglang_spec.policy.stats import Stats
from sglang_spec.protocol import messages, vocabulary
from sglang_spec.protocol.link import Wish
from sglang_spec.transport.base import Found, Peer, Received
from sglang_spec.transport.connect import connect

TARGETS, REQUESTS, ROUND_S, ANSWER = 16, 20, 1.0, 40


@dataclasses.dataclass
class Tally:
    asked: int = 0  # of requests that the drafter had taken and read
    on_time: int = 0


class ScriptedTarget:
    """The product's own pool and dispatcher. Its model agrees with each first draft token."""

    def __init__(self, link: str, fingerprint: list[int], seed: int) -> None:
        hello = messages.Hello(0, list(messages.VERSIONS), f"scripted-{seed}", fingerprint)
        self._pool, self._rng = Pool(hello, 2**20, seed), random.Random(seed)
        self._dispatcher = Dispatcher(self._pool, (), Stats())
        self._transport = connect(parse_addresses(link), Access())
        self._requests = [self._new_request() for _ in range(REQUESTS)]
        self.tally = Tally()

    def _new_request(self) -> Request:
        return Request([self._rng.randrange(300, 9000) for _ in range(24)], 24, 24 + ANSWER)

    def round(self) -> None:
        for event in self._transport.receive():
            if isinstance(event, Found):
                self._pool.add(event.peer.address)
            elif isinstance(event, Received):
                self._pool.receive(
                    event.peer.address, event.message, time.monotonic(), promptly=False
                )
        now = time.monotonic()
        for index, request in enumerate(self._requests):
            if self._advance(request):
                self._dispatcher.place(request, 1.0, 0.0, now)
                self._dispatcher.ask(request, Wish(depth=3))
            else:
                request.release()
                self._requests[index] = self._new_request()
        for address, message in self._pool.outgoing(now, lease_s=10):
            self._transport.send(Peer(address), message)

    def _advance(self, request: Request) -> bool:
        track, guess = request.track, None
        if track and track.ready and not track.lost:
            guess = track.root.candidates
            self.tally.asked += 1
            self.tally.on_time += guess is not None
        request.commit([token for token, _ in (guess or [])[:1]] + [self._rng.randrange(300, 9000)])
        return request.room > 2


def own_user(drafter: Client, encode: models.Tokenizer, first: int) -> list[metrics.Timing]:
    """Busy for about a third of the time."""
    timings = []
    for request in tenants.built_in_requests(encode.encode, 24)[first : first + 10]:
        (answer,) = load.ask(drafter, [request])
        timings.append(metrics.Timing.of(answer, answer.sent))
        time.sleep(2 * (answer.last - answer.sent))
    return timings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--drafter-url", default="http://127.0.0.1:30001")
    parser.add_argument("--link", default="zmq://127.0.0.1:30009")
    args = parser.parse_args()
    drafter = Client(args.drafter_url)
    tokenizer = models.Tokenizer(drafter.model_info()["model_path"])
    fingerprint = vocabulary.fingerprint(*tokenizer.vocabulary())
    targets = [ScriptedTarget(args.link, fingerprint, seed) for seed in range(TARGETS)]
    stop = threading.Event()

    def drive() -> None:
        while not stop.is_set():
            for target in targets:
                target.round()
                time.sleep(ROUND_S / TARGETS)

    drafter.flush_cache()
    alone = own_user(drafter, tokenizer, 0)
    drafter.flush_cache()
    thread = threading.Thread(target=drive)
    thread.start()
    time.sleep(10 * ROUND_S)
    for target in targets:
        target.tally = Tally()
    crowded = own_user(drafter, tokenizer, 0)
    stop.set()
    thread.join()

    served = [target.tally.on_time for target in targets]
    fairness = statistics.mean(served) ** 2 / statistics.mean(n * n for n in served)
    print(f"Drafts for each target: {min(served)} to {max(served)}; Jain's index {fairness:.3f}")
    print(f"On time: {sum(served) / sum(target.tally.asked for target in targets):.1%}")
    for name, figure in (("time per token", metrics.tpot), ("first token", metrics.ttft)):
        ours, theirs = figure(crowded), figure(alone)
        if ours and theirs:
            median, p99 = ours.median / theirs.median, ours.p99 / theirs.p99
            print(f"Own user's {name}: median x{median:.2f}, p99 x{p99:.2f}")


if __name__ == "__main__":
    main()
