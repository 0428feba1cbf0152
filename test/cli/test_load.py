import asyncio
import itertools

import pytest

from sglang_spec.cli.bench.tenants import Tenants
from sglang_spec.cli.generate import Request
from sglang_spec.cli.load import Load, arrival_times, offer


def test_a_closed_loop_keeps_its_users_busy_and_no_more():
    in_flight, seen = set(), []

    async def send(request):
        in_flight.add(request)
        seen.append((request, len(in_flight)))
        await asyncio.sleep(0)
        in_flight.remove(request)
        return request

    requests = [Request(str(number), (), 1) for number in range(9)]
    assert asyncio.run(offer(Load(3), requests, send)) == requests
    assert [request for request, _ in seen] == requests
    assert max(users for _, users in seen) == 3


@pytest.mark.parametrize("load", [Load(2), Load(rate=1e5)])
def test_a_turn_is_sent_only_when_the_one_before_is_answered(load):
    events = []

    async def send(request):
        events.append(f"ask {request.name}")
        await asyncio.sleep(0)
        events.append(f"got {request.name}")
        return request.name

    firsts = [Request(f"{c}1", (), 1, later_turns=[Request(f"{c}2", (), 1)]) for c in "abc"]
    assert asyncio.run(offer(load, firsts, send)) == ["a1", "a2", "b1", "b2", "c1", "c2"]
    assert all(events.index(f"got {c}1") < events.index(f"ask {c}2") for c in "abc")


def test_a_log_is_replayed_at_its_own_times_however_busy_the_server_is(monkeypatch):
    waits, everyone = [], asyncio.Barrier(3)

    async def sleep(seconds):
        waits.append(seconds)

    async def send(_request):
        await asyncio.wait_for(everyone.wait(), 60)

    monkeypatch.setattr(asyncio, "sleep", sleep)
    requests = [Request(str(time), (), 1, arrived=time) for time in (100, 101, 160)]
    asyncio.run(offer(Load(rate=0.1, log_speed=2), requests, send))
    assert waits == [0, 0.5, 30]


def test_arrivals_are_seeded_and_have_their_rate():
    times = arrival_times(200, 4, seed=1)
    assert times == arrival_times(200, 4, seed=1) != arrival_times(200, 4, seed=2)
    assert times[0] == 0
    assert times[-1] == pytest.approx(50, rel=0.05)


def test_bursts_take_their_share_and_come_at_the_same_times_in_every_run():
    tenants = Tenants(drafter=None, requests=[], burst_s=3)
    first, second = (list(itertools.islice(tenants.burst_times(0.3), 20)) for _ in range(2))
    assert first == second
    assert all(10 * n <= time <= 10 * n + 7 for n, time in enumerate(first))
