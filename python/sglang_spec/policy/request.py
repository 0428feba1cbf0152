"""What the target's policies know about one request."""

import dataclasses

from sglang_spec.config.options import MAX_DRAFT_TOKENS
from sglang_spec.policy.lookup import Lookup
from sglang_spec.policy.pool import Drafter
from sglang_spec.policy.tree import Tree
from sglang_spec.protocol.link import Track
from sglang_spec.protocol.messages import Sampling


@dataclasses.dataclass(eq=False)
class Request:
    text: list[int]  # prompt and committed output
    prompt_length: int
    max_length: int
    sampling: Sampling | None = None
    salt: int = 0
    exclusion: str | None = None  # why it gets no drafts at all
    spare_slots: int = MAX_DRAFT_TOKENS  # KV that this round's draft may use
    draft_model: str | None = None  # the only one that may draft for it
    drafter: Drafter | None = None
    track: Track | None = None
    losses: int = 0  # of a drafter
    retry_at: float = 0.0
    # In shadow mode: the draft that would be under verification, and the text that came since.
    shadow: tuple[Tree, int, list[int]] | None = None

    def __post_init__(self) -> None:
        self.lookup = Lookup([] if self.exclusion else self.text)

    @property
    def room(self) -> int:
        """The most draft tokens that could still be used; the bonus token takes one place."""
        return 0 if self.exclusion else max(0, self.max_length - len(self.text) - 1)

    def commit(self, tokens: list[int]) -> None:
        self.text += tokens
        self.lookup.extend(tokens)
        if self.track is not None:
            self.track.advance()

    def release(self) -> None:
        if self.track is not None:
            self.track.link.close(self.track)
        self.track = self.drafter = None
