import dataclasses
import subprocess
import sys

import pytest
import zmq
from msgspec.structs import replace

from sglang_spec.protocol.messages import MAX_MESSAGE_BYTES, Open, Trees, TreeUpdate
from sglang_spec.transport import codec, limits
from sglang_spec.transport.base import Disconnected, Fault, Received
from sglang_spec.transport.limits import RateLimit
from support.relay import Relay

HEARTBEAT = TreeUpdate(999, 0.0, 5.0)


def test_nonsense_costs_only_its_sender_the_connection(net):
    drafter, target, to_target, _ = net.pair()
    send, _ = net.raw_target(drafter.address)
    send(b"\xc1 is in neither encoding")
    net.until(lambda: drafter.peers(Disconnected))
    assert drafter.reasons == {"malformed"}
    assert drafter.peers(Disconnected) == drafter.peers(Fault)
    assert net.greet(drafter, target)[0] == to_target


@pytest.mark.parametrize("fault", [{"echo": float("nan")}, {"trees": b"cut short"}], ids=str)
def test_a_target_survives_a_reply_out_of_bounds(net, fault):
    drafter, target, to_target, _ = net.pair()
    drafter.send(to_target, replace(Trees(1, 0.0, 0.0, 0.0, 0.0, 1, 1), **fault))
    net.until(lambda: target.reasons)
    net.greet(drafter, target)
    assert target.reasons == {"malformed"}
    assert not any(isinstance(message, Trees) for message in target.messages)


def test_an_oversized_message_is_not_sent(net, caplog):
    drafter, target, to_target, to_drafter = net.pair()
    tokens = [2**30] * (MAX_MESSAGE_BYTES // 4)
    target.send(to_drafter, TreeUpdate(1, 0.0, 5.0, opens=[Open(1, 1, tokens)]))
    assert net.greet(drafter, target)[0] == to_target
    assert "Dropped a message" in caplog.text


def test_a_message_that_cannot_be_encoded_is_dropped_and_logged_once(net, caplog):
    drafter, target, to_target, to_drafter = net.pair()
    for token in (2**70, object()):
        target.send(to_drafter, TreeUpdate(1, 0.0, 5.0, opens=[Open(1, 1, [token])]))
    assert net.greet(drafter, target)[0] == to_target
    assert not target.peers(Disconnected)
    assert caplog.text.count("cannot be encoded") == 1
    assert str(2**70) not in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_an_oversized_message_is_refused_before_it_is_held(net):
    address, size = net.address(), 16 * MAX_MESSAGE_BYTES
    program = f"""
from sglang_spec.config.access import Access
from sglang_spec.config.address import parse_addresses
from sglang_spec.protocol.compiled import compile_all
from sglang_spec.transport.base import Disconnected
from sglang_spec.transport.connect import listen

def peak():
    return open("/proc/self/status").read().split("VmHWM:")[1].split()[0]

compile_all()
drafter = listen(parse_addresses("{address}"), Access())
print(peak(), flush=True)
drafter.receive(20)
print(flush=True)
while not any(isinstance(event, Disconnected) for event in drafter.receive(1)):
    pass
print(peak(), flush=True)
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as drafter:
        try:
            before_kib = int(drafter.stdout.readline())
            send, encode = net.raw_target(address)
            send(encode(HEARTBEAT))
            drafter.stdout.readline()
            send(bytes(size))
            after_kib = int(drafter.communicate(timeout=20)[0])
        finally:
            drafter.kill()
    assert (after_kib - before_kib) * 1024 < size / 4


@pytest.mark.parametrize("scheme", ["zmq"])
def test_a_message_of_several_frames_is_malformed(net):
    drafter, dealer = net.drafter(), net.zmq_socket(zmq.DEALER)
    dealer.connect(f"tcp://{drafter.address.authority}")
    dealer.send_multipart([codec.encode(HEARTBEAT)] * 3)
    net.until(lambda: drafter.reasons)
    net.greet(drafter, net.target(drafter.address))
    assert drafter.reasons == {"malformed"}
    assert HEARTBEAT not in drafter.messages


@pytest.mark.skipif(sys.platform != "linux", reason="needs TCP_INFO")
@pytest.mark.parametrize("toward", ["drafter", "target"])
@pytest.mark.parametrize("scheme", ["zmq"])
def test_a_message_whose_frames_never_end_is_cut_off(net, toward):
    drafter = net.drafter()
    with Relay(drafter.address.port) as relay:
        target = net.target(dataclasses.replace(drafter.address, port=relay.port))
        net.greet(drafter, target)
        victim = drafter if toward == "drafter" else target
        frame = b"\x03" + (2**20).to_bytes(8) + bytes(2**20)  # with more to come
        for _ in range(limits.QUEUE_BYTES // 2**20 + 2):
            relay.inject(toward, frame)
        net.until(lambda: victim.reasons)
        assert victim.reasons == {"oversized"}


def test_a_peer_that_does_not_read_costs_a_bounded_queue(net, monkeypatch):
    monkeypatch.setattr(limits, "QUEUE_MESSAGES", 8)
    drafter, target, _, to_drafter = net.pair()
    update = TreeUpdate(999, 0.0, 5.0, opens=[Open(1, 1, [2**30] * 20_000)])
    for _ in range(500):
        target.send(to_drafter, update)
    net.greet(drafter, target)
    assert 0 < drafter.messages.count(update) < 400


def test_a_flood_is_dropped_and_others_are_still_heard(net, monkeypatch):
    monkeypatch.setattr(limits, "RECEIVE_MESSAGES", 16)
    drafter, target, to_target, _ = net.pair()
    monkeypatch.setattr(limits, "MESSAGE_BURST", 100)
    monkeypatch.setattr(limits, "MESSAGES_PER_S", 1)
    send, encode = net.raw_target(drafter.address)
    for _ in range(3000):
        send(encode(HEARTBEAT))
    net.until(lambda: drafter.reasons)
    assert net.greet(drafter, target)[0] == to_target
    assert drafter.reasons == {"rate"}
    assert to_target not in drafter.peers(Fault)
    assert 100 <= drafter.messages.count(HEARTBEAT) < 150


def test_receive_is_bounded_and_takes_peers_in_turn(net, monkeypatch):
    monkeypatch.setattr(limits, "RECEIVE_MESSAGES", 4)
    drafter, loud, _, to_drafter = net.pair()
    quiet = net.target(drafter.address)
    to_quiet, _ = net.greet(drafter, quiet)
    for _ in range(200):
        loud.send(to_drafter, HEARTBEAT)
    quiet.send(to_drafter, HEARTBEAT)
    heard = []

    def step():
        events = drafter.transport.receive(1.0)
        assert len(events) <= 4
        heard.extend(e.peer for e in events if isinstance(e, Received) and e.message == HEARTBEAT)

    net.until(lambda: len(heard) == 201, step, ends=[])
    assert heard.index(to_quiet) < 200


def test_a_target_beyond_the_connection_limit_is_told_and_let_in_later(net, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CONNECTIONS", 2)
    drafter, first, *_ = net.pair()
    net.greet(drafter, net.target(drafter.address))
    third = net.target(drafter.address)
    assert net.refused(third, "full") == {"full"}
    first.close()
    net.greet(drafter, third)


def test_an_allowance_covers_real_use_and_refills():
    allowance = RateLimit()
    now = allowance._filled_at
    assert all(allowance.admit(now + i / 2000) for i in range(100_000))
    now += 60
    assert sum(allowance.admit(now) for _ in range(40_000)) == limits.MESSAGE_BURST
    assert allowance.admit(now + 0.001)


def test_costly_messages_use_up_an_allowance():
    allowance = RateLimit()
    now = allowance._filled_at
    allowance.charge(limits.DECODE_BURST_S + limits.DECODE_SHARE)
    assert not allowance.admit(now + 0.9)
    assert allowance.admit(now + 1.1)
