import dataclasses
import socket
import subprocess
import sys
import threading
import time

import grpc
import pytest
import zmq
from grpc_health.v1 import health_pb2, health_pb2_grpc
from protocol.world import Drafter, Target, candidates_after

from sglang_spec.config.declare import ConfigError
from sglang_spec.protocol.messages import MAX_TOKENS, Hello, Open, Trees, TreeUpdate
from sglang_spec.transport.base import Disconnected, Fault, Found, Peer, Received
from sglang_spec.transport.over_grpc import contract
from support.relay import Relay

only_zmq = pytest.mark.parametrize("scheme", ["zmq"])
only_grpc = pytest.mark.parametrize("scheme", ["grpc"])


def updates(end):
    return [message for message in end.messages if isinstance(message, TreeUpdate)]


def test_messages_arrive_in_order_both_ways(net):
    drafter, target, to_target, to_drafter = net.pair()
    asked = [TreeUpdate(1, float(i), 5.0, closes=[i]) for i in range(100)]
    answers = [Trees(1, float(i), 0.0, 0.0, 0.0, 1, 1) for i in range(100)]
    for update, answer in zip(asked, answers, strict=True):
        target.send(to_drafter, update)
        drafter.send(to_target, answer)
    net.until(lambda: asked[-1] in drafter.messages and answers[-1] in target.messages)
    assert updates(drafter) == asked
    assert [message for message in target.messages if isinstance(message, Trees)] == answers


def test_a_request_gets_its_draft(net):
    there, here, to_target, to_drafter = net.pair()
    drafter, target, text = Drafter(), Target(10**6), [1, 2, 3]
    there.events.clear()
    here.events.clear()

    def converse():
        if message := target.link.outgoing(time.monotonic(), 60.0):
            here.send(to_drafter, message)
        for message in there.messages:
            drafter.sessions.receive(to_target, message, 0.0)
        drafter.step(0.0)
        for peer, message in drafter.settle(0.0):
            there.send(peer, message)
        for message in here.messages:
            target.receive(message, time.monotonic())
        there.events.clear()
        here.events.clear()

    net.until(lambda: target.link.accepts_more, converse)
    entry = target.open(text)
    target.ask(entry, 1, branch=True)
    net.until(lambda: target.reqs["is_done"][entry], converse)
    expected = {(t,): p for t, p in candidates_after(text, len(text)).items()}
    assert target.tree(entry) == pytest.approx(expected)


def test_the_longest_prompt_arrives(net):
    drafter, target, _, to_drafter = net.pair()
    update = TreeUpdate(1, 0.0, 5.0, opens=[Open(1, MAX_TOKENS, [150_000] * MAX_TOKENS)])
    target.send(to_drafter, update)
    net.until(lambda: updates(drafter))
    assert updates(drafter) == [update]


def test_a_target_may_start_first_and_keeps_no_backlog(net):
    target = net.target(net.address())
    net.until(lambda: target.reasons)
    peer = Peer(str(target.address))
    assert target.events[:2] == [Found(peer), Fault(peer, "connection_refused")]
    target.send(target.peers(Found)[0], TreeUpdate(1, 0.0, 5.0))
    drafter = net.drafter(target.address)
    net.greet(drafter, target)
    assert not updates(drafter)
    assert target.reasons == {"connection_refused"}


def test_a_restarted_drafter_is_reached_again_without_old_messages(net):
    drafter, target, _, to_drafter = net.pair()
    drafter.close()
    for _ in range(1000):
        target.send(to_drafter, TreeUpdate(1, 0.0, 5.0))
    restarted = net.drafter(drafter.address)
    net.greet(restarted, target)
    assert target.peers(Disconnected) == [to_drafter]
    assert not updates(restarted)


def test_a_drafter_learns_which_target_left(net):
    drafter, first, to_first, _ = net.pair()
    second = net.target(drafter.address)
    to_second, _ = net.greet(drafter, second)
    first.close()
    net.until(lambda: drafter.peers(Disconnected))
    drafter.send(to_first, Trees(99, 0.0, 0.0, 0.0, 0.0, 1, 1))
    assert net.greet(drafter, second)[0] == to_second
    assert drafter.peers(Disconnected) == [to_first]
    assert all(message.session != 99 for message in second.messages)


@only_zmq
def test_one_server_mixes_both_schemes(net):
    addresses = net.address("zmq"), net.address("grpc")
    drafter, target = net.drafter(*addresses), net.target(*addresses)
    net.until(lambda: len(set(drafter.peers(Received))) == 2, lambda: net.hail(target))
    assert {peer.address.split(":")[0] for peer in drafter.peers(Received)} == {"zmq", "grpc"}


def test_a_taken_port_stops_the_launch_and_frees_the_others(net):
    taken, free = net.drafter().address, net.address()
    with pytest.raises(ConfigError, match=f"Cannot listen on {taken}: the port is taken"):
        net.drafter(free, taken)
    assert net.drafter(free).address == free


def test_localhost_is_one_drafter(net):
    address = dataclasses.replace(net.address(), host="localhost")
    drafter, target = net.drafter(address), net.target(address)
    net.greet(drafter, target)
    assert len(target.peers(Found)) == 1


def test_ipv6_works(net):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    address = dataclasses.replace(net.address(), host="::1")
    to_target, to_drafter = net.greet(net.drafter(address), net.target(address))
    assert to_drafter.address == str(address)
    assert "[::1]" in to_target.address


def test_wakers_wake_for_a_message_and_are_quiet_once_it_is_read(net):
    def is_awake(end, timeout_ms):
        poller = zmq.Poller()
        for waker in end.transport.wakers():
            poller.register(waker, zmq.POLLIN)
        return bool(poller.poll(timeout_ms))

    drafter, target, to_target, to_drafter = net.pair()
    net.until(lambda: not is_awake(drafter, 50) and not is_awake(target, 50))
    for sender, peer, receiver, message in (
        (target, to_drafter, drafter, TreeUpdate(7, 0.0, 5.0)),
        (drafter, to_target, target, Trees(7, 0.0, 0.0, 0.0, 0.0, 1, 1)),
    ):
        sender.send(peer, message)
        assert is_awake(receiver, 20_000)
        assert [event.message for event in receiver.transport.receive()] == [message]
        assert not is_awake(receiver, 0)


def test_a_target_connects_while_both_schedulers_are_away(net):
    drafter = net.drafter()
    with Relay(drafter.address.port) as relay:
        target = net.target(dataclasses.replace(drafter.address, port=relay.port))
        for _ in range(3):
            net.until(lambda: relay.connections, ends=[])
            relay.cut()
        net.greet(drafter, target)
    assert isinstance(drafter.messages[0], Hello)


@pytest.mark.parametrize("fault", ["cut", "partition", "to drafter", "to target"])
def test_a_link_mends_after_a_fault(net, fault):
    drafter = net.drafter()
    with Relay(drafter.address.port, round_trip_s=0.004) as relay:
        target = net.target(dataclasses.replace(drafter.address, port=relay.port))
        before, to_drafter = net.greet(drafter, target)
        if fault == "partition":
            relay.partition()
            target.send(to_drafter, TreeUpdate(1, 0.0, 5.0))
            assert TreeUpdate(1, 0.0, 5.0) not in [
                e.message for e in drafter.transport.receive(0.05)
            ]
            relay.heal()
            assert net.greet(drafter, target)[0] == before
            return
        if fault == "cut":
            relay.cut()
        else:
            relay.inject(fault.removeprefix("to "))
        net.until(lambda: target.peers(Disconnected), lambda: net.hail(target))
        assert net.greet(drafter, target)[0] != before
        assert before in drafter.peers(Disconnected)


# The header of a frame of ZMTP's, and of an unknown kind of HTTP/2's. Neither is complete for long.
LONG_FRAMES = {
    "zmq": b"\x02" + (2**22).to_bytes(8),
    "grpc": (2**14).to_bytes(3) + b"\x77" + bytes(5),
}


@pytest.mark.parametrize("toward", ["drafter", "target"])
def test_a_stream_that_swallows_messages_is_given_up(net, monkeypatch, toward):
    monkeypatch.setattr("sglang_spec.transport.limits.UNANSWERED_S", 0.2)
    drafter = net.drafter()
    with Relay(drafter.address.port) as relay:
        target = net.target(dataclasses.replace(drafter.address, port=relay.port))
        before, _ = net.greet(drafter, target)
        relay.inject(toward, LONG_FRAMES[drafter.address.scheme])
        assert net.greet(drafter, target)[0] != before


def test_a_slow_answer_costs_a_session_no_connection(net, monkeypatch):
    drafter, target, to_target, to_drafter = net.pair()
    with monkeypatch.context() as patch:
        patch.setattr("sglang_spec.transport.limits.UNANSWERED_S", 0.0)
        for sent_at in (0.0, 1.0):
            target.send(to_drafter, TreeUpdate(1, sent_at, 5.0))
    assert net.greet(drafter, target)[0] == to_target


def test_a_proxy_with_no_drafter_behind_it_is_not_a_fault(net):
    address = net.address()
    with Relay(address.port) as relay:
        target = net.target(dataclasses.replace(address, port=relay.port))
        target.events += target.transport.receive(0.1) + target.transport.receive(0.2)
        net.greet(net.drafter(address), target)
    assert not target.reasons


@only_grpc
def test_the_standard_health_service_says_whether_the_drafter_takes_requests(net):
    drafter, target, *_ = net.pair()
    with grpc.insecure_channel(drafter.address.authority) as channel:

        def statuses():
            requests = (health_pb2.HealthCheckRequest(service=s) for s in ("", contract.SERVICE))
            answers = (health_pb2_grpc.HealthStub(channel).Check(r, timeout=20) for r in requests)
            return {health_pb2.HealthCheckResponse.ServingStatus.Name(a.status) for a in answers}

        assert statuses() == {"SERVING"}
        drafter.transport.set_serving(False)
        net.until(lambda: statuses() == {"NOT_SERVING"})
        net.greet(drafter, target)
        drafter.transport.set_serving(True)
        net.until(lambda: statuses() == {"SERVING"})
    assert not target.peers(Disconnected)


def test_closing_leaves_no_thread(net):
    before = set(threading.enumerate())
    drafter, target, *_ = net.pair()
    target.close()
    drafter.close()
    net.until(lambda: set(threading.enumerate()) <= before)
    assert target.transport.receive() == []


def test_open_links_let_the_process_exit_and_zmq_needs_no_grpc(net):
    program = f"""
import sys
from sglang_spec.config.access import Access
from sglang_spec.config.address import parse_addresses
from sglang_spec.protocol.messages import TreeUpdate
from sglang_spec.transport.connect import connect, listen

addresses = parse_addresses("{net.address()}")
drafter, target = listen(addresses, Access()), connect(addresses, Access())
peer = target.receive(20)[0].peer
while not drafter.receive(0.01):
    target.receive()
    target.send(peer, TreeUpdate(1, 0.0, 5.0))
print("grpc" in sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (result.returncode, result.stdout.strip()) == (0, b"%r" % (net.scheme == "grpc"))
