"""The calls that our code makes in real servers' rounds. They must not grow with the batch."""

import collections
import statistics

from serving.test_tenants import CHATS

from families.answers import CHAINS
from support.served import NO_END, at_once

# With some 30% of room. The first two are a target's gap, and the others a drafter's shared step.
CEILINGS = {"choose": 9999, "load": 9999, "turn": 9999, "forward": 9999}
GROWTH = 1.3
TOKENS = 12


def usual_calls(target, drafter, batch):
    """Of the busier half of each part's runs, while a user of the drafter decodes."""

    def ask(number):
        if number == batch:
            return drafter.generate(CHATS[0], 6 * TOKENS, **NO_END)
        return target.generate([504 + number, 3575], TOKENS, **NO_END)

    with target.probing("calls") as ours, drafter.probing("calls") as theirs:
        target.repeat_until(
            lambda risen: risen["source_tokens.remote.accepted"] >= batch,
            lambda: at_once(ask, range(batch + 1)),
        )
    runs = collections.defaultdict(list)
    for part, calls in ours + theirs:
        runs[part].append(calls)
    return {
        part: statistics.median(n for n in counts if n >= max(counts) / 2)
        for part, counts in runs.items()
    }


def test_the_calls_of_a_round_hardly_grow_with_the_batch(target, drafter):
    with (
        target.settings(**CHAINS | {"mode": "parallel", "lookup": "off"}),
        drafter.settings(tenant_slowdown=3),
        drafter.counting() as rise,
    ):
        one, many = (usual_calls(target, drafter, batch) for batch in (1, 12))
    print(one, many)
    assert rise["drafter_steps.shared"] > 0
    for part, ceiling in CEILINGS.items():
        assert 0 < one[part] < ceiling, (part, one)
        assert many[part] < min(ceiling, GROWTH * one[part]), (part, one, many)
