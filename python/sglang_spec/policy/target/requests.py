"""What the target's policies know about its requests."""

import dataclasses
import zlib

import numpy as np

from sglang_spec.config.metrics import FALLBACKS
from sglang_spec.policy.target.corpus import NO_SCOPE
from sglang_spec.protocol.arrays import Array
from sglang_spec.protocol.messages import Sampling
from sglang_spec.protocol.remote_reqs import RemoteReqs

WINDOW = 32768  # the lookup sees so many of a text's last tokens
PREFIX = 64  # requests that begin with this many equal tokens go to the same drafter
NOT_EXCLUDED = -1


@dataclasses.dataclass(frozen=True)
class TargetReq:
    """A request as it arrives."""

    text: Array  # the prompt, and any output so far
    prompt_length: int
    max_length: int
    sampling: Sampling | None = None
    salt: int = 0
    exclusion: str | None = None  # why it gets no drafts at all
    draft_model: str | None = None  # the only one that may draft for it
    is_whole_answer: bool = False  # PARSE's copy, all of which a drafter writes
    scope: int = NO_SCOPE  # equal for the requests that may learn from each other's answers
    is_salted: bool = False  # the client has named its scope
    prediction: Array | None = None
    has_adapter: bool = False


class RequestTable(RemoteReqs):
    def __init__(self, capacity: int, vocab_size: int) -> None:
        super().__init__(capacity, WINDOW, vocab_size)
        self.arrived_as: dict[int, TargetReq] = {}
        self.max_length = self.column(0)
        self.exclusion = self.column(NOT_EXCLUDED)  # a place in `FALLBACKS`
        self.kind = self.column(0)  # for the calibration: 2 if it is sampled, and 4 with an adapter
        self.prefix = self.column(-1)  # a checksum
        self.losses, self.retry_at = self.column(0), self.column(0.0)  # of a drafter
        self.indexed = self.column(0)  # tokens that the lookup has seen
        self.scope, self.is_salted = self.column(NO_SCOPE), self.column(False)

    def admit(self, request: TargetReq) -> int:
        row = self.add(request.text)
        self.arrived_as[row] = request
        self.kind[row] = 2 * (request.sampling is not None) + 4 * request.has_adapter
        if request.exclusion:
            self.exclusion[row] = FALLBACKS.index(request.exclusion)
        else:
            self.max_length[row] = request.max_length
            self.scope[row], self.is_salted[row] = request.scope, request.is_salted
        if len(request.text) > PREFIX:
            self.prefix[row] = zlib.crc32(request.text[:PREFIX].tobytes())
        return row

    def remove(self, row: int) -> None:
        del self.arrived_as[row]
        super().remove(row)

    def room(self, rows: Array) -> Array:
        """The most draft tokens that could still be used; the bonus token takes one place."""
        room: Array = np.maximum(0, self.max_length[rows] - self.length[rows] - 1)
        return room

    def text(self, row: int) -> list[int]:
        """An answer that has outgrown the window lacks its start."""
        first, length = self.arrived_as[row].text, self.length[row]
        later = np.arange(max(len(first), length - self.window), length)
        return [*first.tolist(), *self.at(row, later).tolist()]
