import dataclasses
import math
import socket
import threading

import pytest

from sglang_spec.transport import discovery
from sglang_spec.transport.base import Disconnected, Fault, Found, Gone, Peer

FAILURES = [(socket.EAI_AGAIN, "dns_failure"), (socket.EAI_NONAME, "unknown_name")]


class Dns:
    def __init__(self, *answer):
        self.answer, self.threads = answer, []

    def __call__(self, host):
        self.threads.append(threading.current_thread())
        if isinstance(answer := self.answer, int):
            raise socket.gaierror(answer, "the lookup failed")
        return answer


def at(address, host):
    return dataclasses.replace(address, host=host)


def test_a_name_follows_its_addresses(net):
    first = net.drafter()
    second = net.drafter(at(first.address, "127.0.0.2"))
    dns = Dns("127.0.0.1")
    target = net.target(at(first.address, "drafters.test"), resolver=dns)
    to_target, old = net.greet(first, target)
    dns.answer = ["127.0.0.2"]
    _, new = net.greet(second, target)
    net.until(lambda: to_target in first.peers(Disconnected))
    assert target.peers(Found) == [old, new] == [Peer(str(end.address)) for end in (first, second)]
    assert target.peers(Gone) == [old]
    assert threading.current_thread() not in dns.threads


@pytest.mark.parametrize(("code", "reason"), FAILURES)
def test_the_last_answer_outlives_failed_lookups_only_so_long(
    net, caplog, monkeypatch, code, reason
):
    monkeypatch.setattr(discovery, "STALE_S", dict.fromkeys(discovery.STALE_S, 0))
    discovery.STALE_S[reason] = math.inf
    drafter, dns = net.drafter(), Dns("127.0.0.1")
    target = net.target(at(drafter.address, "drafters.test"), resolver=dns)
    peers = net.greet(drafter, target)
    dns.answer, asked = code, len(dns.threads)
    net.until(lambda: len(dns.threads) > asked + 3)
    assert net.greet(drafter, target) == peers
    assert not target.peers(Gone)
    discovery.STALE_S[reason] = 0
    assert net.refused(target, reason) == {reason}
    assert target.peers(Gone) == [peers[1]]
    net.until(lambda: drafter.peers(Disconnected))
    assert caplog.text.count("Cannot resolve") == 1


@pytest.mark.parametrize(("code", "reason"), FAILURES)
def test_a_name_with_no_address_is_a_peer_until_it_has_one(net, code, reason):
    drafter, dns = net.drafter(), Dns()
    dns.answer = code
    target = net.target(at(drafter.address, "drafters.test"), resolver=dns)
    net.until(lambda: target.reasons)
    name = Peer(str(target.address))
    assert target.events[:2] == [Found(name), Fault(name, reason)]
    dns.answer = ["127.0.0.1"]
    net.greet(drafter, target)
    assert target.peers(Gone) == [name]


def test_an_address_stays_while_any_name_leads_to_it(net):
    drafter, dns = net.drafter(), Dns("127.0.0.1", "127.0.0.1")
    target = net.target(drafter.address, at(drafter.address, "drafters.test"), resolver=dns)
    net.until(lambda: len(dns.threads) > 1)
    dns.answer, asked = [], len(dns.threads)
    net.until(lambda: len(dns.threads) > asked + 1)
    _, to_drafter = net.greet(drafter, target)
    assert target.peers(Found).count(to_drafter) == 1
    assert not target.peers(Gone)


def test_a_stuck_lookup_holds_up_nothing_else(net):
    drafter, released = net.drafter(), threading.Event()

    def resolver(host):
        return ["127.0.0.1"] if host == "quick.test" else released.wait() and []

    names = at(drafter.address, "stuck.test"), at(drafter.address, "quick.test")
    _, to_drafter = net.greet(drafter, net.target(*names, resolver=resolver))
    released.set()
    assert to_drafter.address == str(drafter.address)


def test_redialling_backs_off_with_jitter_up_to_a_limit():
    waits = []

    class Stopping:
        wait = staticmethod(waits.append)

        def is_set(self):
            return len(waits) == 20

    discovery.redial(lambda *_: None, None, Stopping())
    assert waits[0] <= discovery.FIRST_BACKOFF_S
    assert all(0.5 <= wait / discovery.LONGEST_BACKOFF_S <= 1 for wait in waits[10:])
    assert len(set(waits)) == len(waits)
