"""The calls that our code makes in real servers' rounds. They must not grow with the batch."""

import itertools
import statistics

from serving.test_tenants import CHATS

from families.answers import CHAINS
from support.served import NO_END, at_once

# With up to 30% of room. The first two are a target's gap, and the others a drafter's shared step.
CEILINGS = {"choose": 210, "load": 50, "turn": 330, "forward": 110}
GROWTH = 1.3
TOKENS = 12


def usual_calls(target, drafter, batch):
    """In rounds with drafts, and in the drafter's steps that its user shares with them."""

    def ask(number):
        if number == batch:
            return drafter.generate(CHATS[0], 6 * TOKENS, **NO_END)
        return target.generate([504 + number, 3575], TOKENS, **NO_END)

    with target.probing("calls") as ours, drafter.probing("calls") as theirs:
        for _ in range(3):  # so that some turn has no message to read
            target.repeat_until(
                lambda risen: risen["source_tokens.remote.accepted"] >= batch,
                lambda: at_once(ask, range(batch + 1)),
            )

    def busy(notes, part):
        counts = [calls for name, calls in notes if name == part]
        return [calls for calls in counts if calls > 1.5 * min(counts)] or counts

    shared = statistics.median(busy(theirs, "forward"))
    # The least, because a turn may also have messages to read, or metrics to write.
    turn = min(a[1] for a, b in itertools.pairwise(theirs) if b[0] == "forward" and b[1] >= shared)
    return {
        "choose": statistics.median(calls for name, calls in ours if name == "choose"),
        "load": statistics.median(busy(ours, "load")),
        "turn": turn,
        "forward": shared,
    }


def test_the_calls_of_a_round_hardly_grow_with_the_batch(target, drafter):
    with (
        target.settings(**CHAINS | {"mode": "parallel", "lookup": "off"}),
        drafter.settings(tenant_slowdown=3),
        drafter.counting() as rise,
    ):
        one, many = (usual_calls(target, drafter, batch) for batch in (1, 12))
    assert rise["drafter_steps.shared"] > 0
    for part, ceiling in CEILINGS.items():
        assert 0 < one[part] < ceiling, (part, one)
        assert many[part] < min(ceiling, GROWTH * one[part]), (part, one, many)
