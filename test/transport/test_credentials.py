import dataclasses
import itertools
import logging
import types
from pathlib import Path

import pytest
import zmq

from sglang_spec.config.access import Access, Token
from sglang_spec.config.declare import ConfigError
from sglang_spec.protocol.messages import Hello, TreeUpdate
from sglang_spec.transport import limits
from sglang_spec.transport.base import Disconnected, Received
from sglang_spec.transport.keyring import Keyring
from sglang_spec.transport.over_zmq import curve
from support.relay import Relay, _Connection

ALICE, BOB, EVE = (letter * 32 for letter in "abe")
NAME = "drafters.test"

only_zmq = pytest.mark.parametrize("scheme", ["zmq"])
only_grpc = pytest.mark.parametrize("scheme", ["grpc"])


@pytest.fixture
def mount(tmp_path):
    """Writes a file as Kubernetes updates a Secret: by swapping a symbolic link."""
    versions = itertools.count()

    def write(name, text):
        version = tmp_path / f"..{next(versions)}"
        version.write_text(text)
        (tmp_path / "..new").symlink_to(version)
        return str((tmp_path / "..new").replace(tmp_path / name))

    return write


def target_by_name(net, drafter, name=NAME, **access):
    address = dataclasses.replace(drafter.address, host=name)
    return net.target(address, resolver=lambda _: ["127.0.0.1"], **access)


def without(options, *keys):
    return {key: value for key, value in options.items() if key not in keys}


def mount_tls(mount, options):
    return {key: mount(key, Path(path).read_text()) for key, path in options.items()}


def test_listening_beyond_loopback_needs_credentials(net):
    with pytest.raises(ConfigError, match="open to the network"):
        net.drafter(dataclasses.replace(net.address(), host="0.0.0.0"))


def test_the_drafters_file_names_the_target(net, mount):
    drafter = net.drafter(token_file=mount("all", f"alice {ALICE}\nbob {BOB}\n"))
    target = net.target(drafter.address, token_file=mount("own", f"alice {BOB}"))
    assert net.greet(drafter, target)[0].identity == "bob"


@pytest.mark.parametrize("token", [EVE, ALICE[:-1], ALICE + "a", None])
def test_a_target_without_a_listed_token_is_told_so(net, mount, token):
    drafter = net.drafter(token_file=mount("all", ALICE))
    target = net.target(drafter.address, token_file=token and mount("own", token))
    assert net.refused(target, "token") == {"token"}
    net.until(lambda: "token" in drafter.reasons)
    assert not drafter.messages


def test_one_credential_cannot_take_every_connection(net, mount, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CONNECTIONS", 4)
    drafter = net.drafter(token_file=mount("all", f"alice {ALICE}\nbob {BOB}"))
    alice = mount("alice", ALICE)
    for _ in range(2):
        net.greet(drafter, net.target(drafter.address, token_file=alice))
    assert net.refused(net.target(drafter.address, token_file=alice), "full") == {"full"}
    bob = net.target(drafter.address, token_file=mount("bob", BOB))
    assert net.greet(drafter, bob)[0].identity == "bob"


def test_the_connections_of_one_credential_share_one_rate(net, mount, monkeypatch):
    monkeypatch.setattr(limits, "MESSAGE_BURST", 150)
    monkeypatch.setattr(limits, "MESSAGES_PER_S", 0)
    drafter = net.drafter(token_file=mount("all", f"alice {ALICE}\nbob {BOB}"))
    targets = [net.target(drafter.address, token_file=mount(t, t)) for t in (ALICE, ALICE, BOB)]
    peers = [net.greet(drafter, target)[1] for target in targets]
    for target, peer in zip(targets, peers, strict=True):
        for _ in range(100):
            target.send(peer, TreeUpdate(0, 0.0, 5.0))

    def heard(name):
        received = [e for e in drafter.events if isinstance(e, Received) and not e.message.session]
        return sum(event.peer.identity == name for event in received)

    net.until(lambda: heard("bob") == 100 and "rate" in drafter.reasons)
    assert heard("alice") <= 150


def test_revoking_a_token_cuts_only_its_connections(net, mount, caplog):
    caplog.set_level(logging.DEBUG)
    drafter = net.drafter(token_file=mount("all", f"alice {ALICE}\nbob {BOB}\n"))
    alice = net.target(drafter.address, token_file=mount("alice", ALICE))
    bob = net.target(drafter.address, token_file=mount("bob", BOB))
    (to_alice, _), (to_bob, _) = net.greet(drafter, alice), net.greet(drafter, bob)
    mount("all", f"alice {ALICE}\n")
    net.until(lambda: "token" in bob.reasons and bob.peers(Disconnected))
    assert net.greet(drafter, alice)[0] == to_alice
    assert drafter.peers(Disconnected) == [to_bob]
    mount("all", "# nobody\n")
    assert net.refused(alice, "token") == {"token"}
    said = caplog.text + repr([end.events for end in net.ends])
    assert ALICE not in said
    assert BOB not in said


def test_a_file_that_is_caught_half_written_revokes_nothing(mount):
    whole, in_force = f"alice {ALICE}\nbob {BOB}", []
    keyring = Keyring(Access(token_file=mount("all", whole)), "draft")
    texts = [f"alice {ALICE}", whole, f"bob {BOB}", f"bob {BOB}"]

    def is_stopping(_seconds):
        in_force.append(len(keyring.secrets.tokens))
        return not (texts and mount("all", texts.pop(0)))

    keyring.watch(types.SimpleNamespace(wait=is_stopping))
    assert in_force == [2, 2, 2, 2, 1]


def test_a_token_is_rotated_without_a_restart(net, mount):
    drafter = net.drafter(token_file=mount("all", f"alice {ALICE}"))
    target = net.target(drafter.address, token_file=mount("own", ALICE))
    old, _ = net.greet(drafter, target)
    mount("own", BOB)
    mount("all", f"alice {BOB}")
    net.until(lambda: old in drafter.peers(Disconnected))
    assert net.greet(drafter, target)[0].identity == "alice"


def test_a_file_that_goes_bad_leaves_the_old_tokens_in_force(net, mount, caplog):
    drafter = net.drafter(token_file=mount("all", f"alice {ALICE}"))
    mount("all", f"alice {ALICE} {BOB}")
    net.until(lambda: "stay in force" in caplog.text)
    target = net.target(drafter.address, token_file=mount("own", ALICE))
    assert net.greet(drafter, target)[0].identity == "alice"
    assert caplog.text.count("stay in force") == 1
    assert BOB not in caplog.text


@pytest.mark.parametrize("protected", [False, True])
def test_only_a_protected_link_hides_its_messages(net, mount, pki, monkeypatch, protected):
    wire, put = [], _Connection.put
    monkeypatch.setattr(_Connection, "put", lambda *args: (wire.append(args[2]), put(*args)))
    access = {"token_file": mount("all", ALICE)} if protected else {}
    if protected and net.scheme == "grpc":
        access |= pki("localhost")
    drafter = net.drafter(**access)
    with Relay(drafter.address.port) as relay:
        address = dataclasses.replace(drafter.address, host="localhost", port=relay.port)
        target = net.target(address, **access)
        target.send(net.greet(drafter, target)[1], Hello(0, [1], "a private matter", []))
        net.until(lambda: drafter.messages[-1].session == 0)
    assert (b"a private matter" in b"".join(wire)) != protected
    assert ALICE.encode() not in b"".join(wire)


@only_zmq
def test_a_target_with_a_token_refuses_a_drafter_without_curve(net, mount):
    drafter = net.drafter()
    target = net.target(drafter.address, token_file=mount("own", ALICE))
    assert net.refused(target, "token") == {"token"}
    assert not drafter.messages


@only_zmq
def test_a_drafter_that_lacks_the_targets_token_is_sent_nothing(net, mount):
    address, router, heard = net.address(), net.zmq_socket(zmq.ROUTER), []
    router.curve_server, router.curve_secretkey = True, curve.server_keys()[1]
    router.bind(f"tcp://{address.authority}")
    target = net.target(address, token_file=mount("own", ALICE))

    def answer_with_another_token():
        net.hail(target)
        while router.poll(0):
            route, challenge = router.recv_multipart()
            heard.append(challenge)
            router.send_multipart([route, curve.proof(Token("eve", EVE.encode()), challenge)])

    net.until(lambda: "token" in target.reasons and len(heard) > 1, answer_with_another_token)
    assert {len(message) for message in heard} == {curve.CHALLENGE_BYTES}
    assert len(set(heard)) == len(heard)


@only_grpc
def test_tls_checks_the_configured_name_and_not_the_address(net, mount, pki):
    access = {"token_file": mount("all", f"alice {ALICE}")}
    drafter = net.drafter(**without(pki(NAME), "tls_ca"), **access)
    access["tls_ca"] = pki(NAME)["tls_ca"]
    to_target, to_drafter = net.greet(drafter, target_by_name(net, drafter, **access))
    assert (to_target.identity, to_drafter.address) == ("alice", str(drafter.address))
    assert net.refused(target_by_name(net, drafter, "other.test", **access), "tls") == {"tls"}


@only_grpc
def test_mutual_tls_names_the_target_by_its_certificate(net, pki):
    drafter = net.drafter(**pki(NAME))
    assert net.greet(drafter, target_by_name(net, drafter, **pki("chat")))[0].identity == "chat"


@only_grpc
@pytest.mark.parametrize(
    "mistake", ["no TLS", "no certificate", "foreign certificate", "foreign CA", "plain drafter"]
)
def test_a_tls_mistake_is_named(net, pki, mistake):
    drafter = net.drafter(**({} if mistake == "plain drafter" else pki(NAME)))
    own, foreign = pki("chat"), pki("chat", "foreign")
    access = {
        "no TLS": {},
        "no certificate": {"tls_ca": own["tls_ca"]},
        "foreign certificate": foreign | {"tls_ca": own["tls_ca"]},
        "foreign CA": own | {"tls_ca": foreign["tls_ca"]},
        "plain drafter": own,
    }[mistake]
    assert net.refused(target_by_name(net, drafter, **access), "tls") == {"tls"}
    assert not drafter.peers(Received)


@only_grpc
def test_a_renewed_certificate_is_served_and_links_stay(net, mount, pki):
    drafter = net.drafter(**mount_tls(mount, without(pki(NAME), "tls_ca")))
    target = target_by_name(net, drafter, tls_ca=pki(NAME)["tls_ca"])
    peers = net.greet(drafter, target)
    mount_tls(mount, without(pki("renewed.test"), "tls_ca"))
    net.greet(drafter, target_by_name(net, drafter, "renewed.test", tls_ca=pki(NAME)["tls_ca"]))
    assert net.greet(drafter, target) == peers


@only_grpc
def test_changing_the_authority_cuts_those_that_it_signed(net, mount, pki):
    drafter = net.drafter(**mount_tls(mount, pki(NAME)))
    old = target_by_name(net, drafter, **pki("old"))
    to_old, _ = net.greet(drafter, old)
    mount_tls(mount, {"tls_ca": pki("new", "next")["tls_ca"]})
    new = target_by_name(net, drafter, **pki("new", "next") | {"tls_ca": pki(NAME)["tls_ca"]})
    assert net.greet(drafter, new)[0].identity == "new"
    assert "tls" in net.refused(old, "tls")
    assert to_old in drafter.peers(Disconnected)


@only_grpc
def test_pem_files_saved_on_windows_work(net, pki, tmp_path):
    access = pki(NAME)
    for key, path in access.items():
        access[key] = str(tmp_path / key)
        Path(access[key]).write_text(Path(path).read_text(), "utf-16", newline="\r\n")
    drafter = net.drafter(**access)
    assert net.greet(drafter, target_by_name(net, drafter, **access))[0].identity == NAME


@only_grpc
def test_the_wrong_key_stops_the_launch(net, pki):
    with pytest.raises(ConfigError, match="is not the key of"):
        net.drafter(**pki(NAME) | {"tls_key": pki("chat")["tls_key"]})


@only_grpc
@pytest.mark.parametrize(
    "kind", [{"key": "P-384"}, {"key": "rsa:2048"}, {"ca_key": "P-521"}, {"ca_key": "ed25519"}]
)
def test_other_kinds_of_certificate_work(net, pki, kind):
    drafter = net.drafter(**pki(NAME, **kind))
    net.greet(drafter, target_by_name(net, drafter, **pki("chat", **kind)))


@only_grpc
@pytest.mark.parametrize(
    ("kind", "flaw"),
    [
        ({"key": "P-521"}, "tls-cert .* type secp521r1"),
        ({"key": "ed25519"}, "tls-cert .* type Ed25519"),
        ({"key": "rsa-pss"}, "tls-cert .* type RSA-PSS"),
        ({"key": "explicit"}, "tls-cert .* explicit curve"),
        ({"ca_key": "rsa:2048", "digest": "sha3-256"}, "tls-cert .* SHA-3"),
        ({"ca_key": "ed448"}, "tls-cert .* Ed448 signature"),
        ({"ca_key": "secp256k1"}, "tls-ca .* type secp256k1"),
    ],
)
def test_a_certificate_that_grpc_cannot_use_stops_the_launch(net, pki, monkeypatch, kind, flaw):
    access = pki("chat", **kind)
    for launch in (net.drafter, net.target):
        with pytest.raises(ConfigError, match=flaw):
            launch(net.address(), **access)
    # This part fails once gRPC learns the kind, which should then be allowed.
    monkeypatch.setattr("sglang_spec.config.certificates.flaw", lambda *_, **__: None)
    drafter = net.drafter(**pki(NAME, **without(kind, "key", "digest")))
    net.refused(target_by_name(net, drafter, **access), "tls")


@only_grpc
def test_one_usable_authority_is_enough(net, pki, mount):
    paths = [pki(NAME, ca_key=key)["tls_ca"] for key in ("secp256k1", "P-256")]
    bundle = mount("ca", "".join(Path(path).read_text() for path in paths))
    drafter = net.drafter(**without(pki(NAME), "tls_ca"))
    net.greet(drafter, target_by_name(net, drafter, tls_ca=bundle))


@only_grpc
def test_a_renewal_that_grpc_cannot_use_is_refused(net, mount, pki, caplog):
    drafter = net.drafter(**mount_tls(mount, pki(NAME)))
    mount_tls(mount, pki(NAME, key="ed25519"))
    net.until(lambda: "Ed25519, which gRPC cannot use" in caplog.text)
    net.greet(drafter, target_by_name(net, drafter, **pki("chat")))
