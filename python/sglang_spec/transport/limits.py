"""What one peer may cost, and the words for what went wrong."""

import enum
import time
from collections.abc import Sequence

MAX_CONNECTIONS = 256  # per listening address, and addresses per DNS name

MESSAGES_PER_S = 10_000  # per identity, or per connection where there is none
MESSAGE_BURST = 30_000  # covers what piles up during a long forward pass
DECODE_SHARE = 0.5  # of the scheduler's time, likewise
DECODE_BURST_S = 0.5

QUEUE_MESSAGES = 256  # per connection and direction
QUEUE_BYTES = 32 * 2**20

RECEIVE_MESSAGES = 256  # per call of `receive`
RECEIVE_S = 0.02  # after this long, `receive` starts on no further message

HANDSHAKE_S = 5.0
UNACKNOWLEDGED_S = 5.0  # a connection whose host has stopped answering is given up
# A greeting with no answer makes a target dial again: soon, and then after twice as long each time.
UNANSWERED_S, LONGEST_UNANSWERED_S = 2.0, 30.0
TICK_S = 0.25  # how often background threads look around


class Reason(enum.StrEnum):
    """Every `Fault.reason`."""

    MALFORMED = "malformed"
    OVERSIZED = "oversized"
    RATE = "rate"
    FULL = "full"
    TOKEN = "token"
    TLS = "tls"
    PROTOCOL = "protocol"
    HTTP_PORT = "http_port"
    CONNECTION_REFUSED = "connection_refused"
    UNREACHABLE = "unreachable"
    UNKNOWN_NAME = "unknown_name"
    DNS_FAILURE = "dns_failure"


# Nobody was reached, so no peer is at fault. A target's transport repeats these while they last.
UNREACHED = frozenset(
    {Reason.CONNECTION_REFUSED, Reason.UNREACHABLE, Reason.UNKNOWN_NAME, Reason.DNS_FAILURE}
)


def has_room(identity: str, admitted: Sequence[str]) -> bool:
    """`admitted` has each connection's identity. None may take more than it leaves free."""
    return MAX_CONNECTIONS - len(admitted) > (admitted.count(identity) if identity else 0)


class RateLimit:
    """One peer's token buckets, of messages and of time spent decoding them."""

    def __init__(self) -> None:
        self._messages = float(MESSAGE_BURST)
        self._decode_s = DECODE_BURST_S
        self._filled_at = time.monotonic()

    def admit(self, now: float) -> bool:
        elapsed, self._filled_at = max(now - self._filled_at, 0.0), now
        self._messages = min(self._messages + elapsed * MESSAGES_PER_S, MESSAGE_BURST)
        self._decode_s = min(self._decode_s + elapsed * DECODE_SHARE, DECODE_BURST_S)
        if self._messages < 1 or self._decode_s <= 0:
            return False
        self._messages -= 1
        return True

    def charge(self, decode_s: float) -> None:
        self._decode_s -= decode_s
