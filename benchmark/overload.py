"""Sixteen scripted targets offer one running drafter ten times the requests that it takes.

Launch that drafter with `--spectre-max-batch-size 32`, since they have 320 requests in all. This
reports how evenly it serves them, how many drafts come within a round, and what its own user feels.
"""

import argparse
import dataclasses
import random
import statistics
import threading
import time

import numpy as np
from paced.network import Network

from sglang_spec.cli import load, models
from sglang_spec.cli.bench import metrics, tenants
from sglang_spec.cli.client import Client
from sglang_spec.policy.stats import Stats
from sglang_spec.policy.target.dispatch import Dispatcher
from sglang_spec.policy.target.requests import TargetReq
from sglang_spec.protocol import vocabulary

TARGETS, REQUESTS, ROUND_S, ANSWER = 16, 20, 1.0, 40


@dataclasses.dataclass
class Tally:
    asked: int = 0  # of requests that the drafter had taken and read
    on_time: int = 0


class ScriptedTarget:
    """The product's own pool and dispatcher. Its model agrees with each first draft token."""

    def __init__(self, link: str, fingerprint: list[int], seed: int) -> None:
        self._network, self._rng = Network(link, fingerprint, seed, REQUESTS), random.Random(seed)
        self._requests = self._network.pool.requests
        self._dispatcher = Dispatcher(self._network.pool, (), Stats())
        self._rows = np.array([self._admit() for _ in range(REQUESTS)])
        self.tally = Tally()

    def _word(self) -> int:
        return self._rng.randrange(300, 9000)

    def _admit(self) -> int:
        prompt = np.array([self._word() for _ in range(24)])
        return self._requests.admit(TargetReq(prompt, len(prompt), len(prompt) + ANSWER))

    def round(self) -> None:
        rows = self._rows
        self._network.receive(promptly=False)
        self._advance()
        for place in (self._requests.room(rows) <= 2).nonzero()[0]:
            self._dispatcher.release(int(rows[place]))
            rows[place] = self._admit()
        self._dispatcher.place(rows, 1.0, 0.0, time.monotonic())
        self._dispatcher.ask(rows, 3)
        self._network.send()

    def _advance(self) -> None:
        requests, rows = self._requests, self._rows
        drafts = requests.drafts(rows)
        firsts = (drafts.parent < 0) & drafts.is_first()
        guesses = dict(zip(drafts.owner[firsts], drafts.token[firsts], strict=True))
        self.tally.asked += int(requests.is_ready(rows).sum())
        self.tally.on_time += len(guesses)
        new = [[guesses[n]] if n in guesses else [] for n in range(len(rows))]
        new = [[*accepted, self._word()] for accepted in new]
        requests.append(rows, np.array(list(map(len, new))), np.concatenate(new))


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
