"""What an operator should do about a link that is down."""

from sglang_spec.transport.limits import Reason

_BROKE_A_LIMIT = "Run the same sglang-spec on both servers, and check any proxy between them."
_ADVICE: dict[str, str] = {
    Reason.MALFORMED: _BROKE_A_LIMIT,
    Reason.OVERSIZED: _BROKE_A_LIMIT,
    Reason.RATE: _BROKE_A_LIMIT,
    Reason.FULL: "The drafter has all the targets that it allows: add a drafter.",
    Reason.TOKEN: "Give both servers a --spectre-token-file, and list the target's token in the "
    "drafter's.",
    Reason.TLS: "Give both servers matching --spectre-tls-* files; the drafter's certificate must "
    "name the host in --spectre-drafters.",
    Reason.PROTOCOL: "Give --spectre-drafters the scheme and port of the drafter's "
    "--spectre-listen.",
    Reason.HTTP_PORT: "An HTTP server answers there: give --spectre-drafters the port in the "
    "drafter's --spectre-listen, not its --port.",
    Reason.CONNECTION_REFUSED: "Nothing listens there: start the drafter, or give "
    "--spectre-drafters the address in its --spectre-listen.",
    Reason.UNREACHABLE: "The host does not answer: check the address in --spectre-drafters, and "
    "any firewall or NetworkPolicy.",
    Reason.UNKNOWN_NAME: "The name has no address: check its spelling in --spectre-drafters, and "
    "on Kubernetes that the drafter has a ready pod.",
    Reason.DNS_FAILURE: "Name lookups are failing: check the target's DNS, or give "
    "--spectre-drafters an IP address.",
    # A drafter's refusals.
    "version": "Install the same sglang-spec on both servers.",
    "tokenizer": "Run this release of sglang-spec on both servers, so that the drafter can "
    "translate. If they do, one of their logs says why it cannot: draft with a small model of the "
    "target's family.",
}
_OTHERWISE = "Check that the drafter runs, and that --spectre-drafters has its --spectre-listen."


def advice(reason: str) -> str:
    """A sentence for a `Fault.reason`, a refusal's `reason: detail`, or any other reason."""
    return _ADVICE.get(reason.partition(":")[0], _OTHERWISE)
