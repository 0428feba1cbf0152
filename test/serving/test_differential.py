"""Random requests, at random concurrency and settings, get exactly the plain server's answers."""

import functools
import random

import pytest

from families.answers import CHAINS
from support import surface
from support.liar import Liar
from support.served import MEDIUM, at_once, eventually

WAVE = 10
# With these the drafter's tokens are verified however busy the machine is.
FIRST_WAVE = CHAINS | {"lookup": "off", "memory": "off"}


@pytest.fixture(scope="module")
def references():
    return {}


@pytest.fixture
def compare(plain, references, request):
    """Returns the counters' rise on the server that was compared."""

    def run(server, share=1.0, **fixed):
        seed, count = request.config.getoption("--seed"), request.config.getoption("--requests")
        cases_rng, rng, differences = random.Random(seed), random.Random(seed + 1), []
        cases = [_random_case(cases_rng, number) for number in range(round(share * count))]
        for start in range(len(references), len(cases), 3 * WAVE):
            answers = at_once(functools.partial(surface.answer, plain), cases[start:][: 3 * WAVE])
            references.update(enumerate(answers, start))
        with server.counting() as counters:
            for start in range(0, len(cases), WAVE):
                settings = _random_settings(rng) | ({} if start else FIRST_WAVE) | fixed
                users = rng.choice((1, 2, 3, 5, WAVE))
                with server.settings(**settings):
                    ask = functools.partial(surface.answer, server)
                    answers = at_once(ask, cases[start : start + WAVE], users)
                differences += [
                    (
                        number,
                        cases[number],
                        settings,
                        *surface.first_difference(answer, references[number]),
                    )
                    for number, answer in enumerate(answers, start)
                    if answer != references[number]
                ]
                print(f"{start + len(answers)} compared, {len(differences)} differ")
        assert not differences, "\n\n".join("\n".join(map(str, d)) for d in differences[:3])
        return counters

    return run


def _random_case(rng, number):
    if number % 5 < 4:
        return surface.random_case(rng)
    return surface.random_conversation(rng, is_streaming=number % 15 != 9)


def _random_settings(rng):
    # Left to itself, a busy CPU verifies few drafts, so often force it to.
    return {
        "verify_budget": rng.choice(("auto", "auto", "full", 0.5)),
        "mode": rng.choice(("auto", "ordinary", "parallel")),
        "lookup": rng.choice(("on", "off")),
        "memory": rng.choice(("shared", "shared", "off")),
        "num_steps": rng.choice((2, 4, 7)),
    }


def test_with_a_real_drafter(compare, target, drafter):
    counters = compare(target)
    assert counters["source_tokens.remote.accepted"] > 50
    assert counters["source_tokens.remote.rejected"] > 50
    target.assert_nothing_leaked()
    drafter.assert_nothing_leaked()


def test_with_a_drafter_that_lies(compare, target, drafter, links):
    with drafter.settings(state="paused"), Liar(links.liar, MEDIUM):
        eventually(lambda: target.drafters_up() == 2)
        counters = compare(target, 0.5, memory="off")  # or earlier answers outdo its lies
    assert counters["source_tokens.remote.rejected"] > 50
    target.assert_nothing_leaked()


@pytest.mark.parametrize("name", ["target", "tight_target"])
def test_with_and_without_overlap_a_target_learns_how_often_its_drafter_is_right(request, name):
    server = request.getfixturevalue(name)

    def has_learnt():
        server.generate("Tell me about the sea.", 24, ignore_eos=True)
        estimates = server.status()["estimates"]
        return any(0.2 < rate < 1 for key, rate in estimates.items() if "hit_rate" in key)

    eventually(has_learnt)


def test_with_pages_short_chunks_and_little_kv(compare, tight_target, tight_drafter):
    with tight_target.probing("calls") as calls:
        assert compare(tight_target, 0.5)["source_tokens.remote.accepted"] > 0
    assert "fill" in dict(calls)  # so some steps were staged
    tight_target.assert_nothing_leaked()
    tight_drafter.assert_nothing_leaked()
