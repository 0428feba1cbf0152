"""What a target and a drafter say to each other.

The target owns the truth and the drafter holds a cache. Everything about a request names the
length of committed text that it refers to, so a lost, repeated or late message is harmless.

Each struct travels as an array. A later version may append fields that have defaults; it may
never reorder or remove one.
"""

from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

VERSION = 2
MAX_MESSAGE_BYTES = 8 * 2**20
MAX_REQUESTS = 4096  # per message
MAX_TOKENS = 2**20  # per message
MAX_PATH = 64  # the depth of a tree
MAX_COUNT = 2**31 - 1
MAX_DEPTH = MAX_PATH // 2 - 1  # of a draft
MAX_PENDING = MAX_PATH // 2  # tokens of a request that are under verification
MAX_OUTCOMES = 32
MAX_NODES = 512  # of a request's tree
MAX_MESSAGE_NODES = 2**17
MAX_VOCABULARY = 2**19  # tokens of a tokenizer that is described
MAX_SPELLING, MAX_SPELLINGS = 255, 6 * 2**20  # bytes of one token, and of all
MAX_TURN_BYTES = 4096
# How our own models draft. A node gets so many children, out of a pool that shares its confidence.
CANDIDATES, POOL = 4, 16
# A target's best token is the drafter's best more often than the drafter's own softmax says.
SHARPNESS = 1.5

Id = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Count = Annotated[int, Meta(ge=0, le=MAX_COUNT)]
Token = Count
Share = Annotated[float, Meta(ge=0, le=1)]
Seconds = Annotated[float, Meta(ge=0, le=1e12)]
Text = Annotated[str, Meta(max_length=512)]
Tokens = Annotated[list[Token], Meta(max_length=MAX_TOKENS)]
TurnBytes = Annotated[bytes, Meta(max_length=MAX_TURN_BYTES)]


class TokenizerData(Struct, array_like=True):
    """All that a drafter with another tokenizer needs of the target's. None of it is run."""

    spellings: Annotated[bytes, Meta(max_length=MAX_SPELLINGS)]  # each token's bytes, by id
    lengths: Annotated[bytes, Meta(min_length=1, max_length=MAX_VOCABULARY)]  # a byte for each
    sample: Annotated[list[Token], Meta(max_length=512)]  # some text, as the tokenizer splits it
    start: TurnBytes  # stands before a text that is no chat
    # What the chat template puts around the turns' contents. Empty if there is none.
    user: TurnBytes  # before a first turn that is the user's
    system: TurnBytes  # before a system turn
    after_system: TurnBytes  # from there to the user's turn
    to_assistant: TurnBytes  # from the user's turn to the assistant's
    to_user: TurnBytes  # and back


class Hello(Struct, tag=1, array_like=True):
    """Target to drafter, until it is answered. A new `session` starts from nothing."""

    session: Id
    versions: Annotated[list[Count], Meta(max_length=64)]
    model: Text
    vocabulary: Annotated[list[Count], Meta(max_length=8192)]  # see `vocabulary.fingerprint`
    can_describe: bool = False  # its tokenizer, if it is refused with "describe"
    tokenizer: TokenizerData | None = None  # only in the Hello after such a refusal
    release: Text = ""  # of the target's software, for people


class Welcome(Struct, tag=2, array_like=True):
    session: Id
    version: Count
    model: Text
    max_context: Count  # most tokens that the drafter holds for one request
    translated: bool = False  # the drafter has another tokenizer
    release: Text = ""  # of the drafter's software, for people


class Refusal(Struct, tag=3, array_like=True):
    """Answers a Hello, or an update whose session the drafter does not know."""

    session: Id
    reason: Text  # "version", "tokenizer", "describe", "session" or "full"
    detail: Text


class Sampling(Struct, array_like=True, frozen=True):
    """Lets the drafter add the noise that the target will add."""

    seed: Id
    temperature: Annotated[float, Meta(gt=0, le=1e6)]
    top_k: Count  # 0 for no limit
    top_p: Share
    min_p: Share


class Open(Struct, array_like=True):
    """Hands over a request. Its `req` is higher than any before it in the session."""

    req: Id
    length: Count  # of the committed text
    tokens: Tokens  # that text, or an excerpt that ends where it ends
    sampling: Sampling | None = None  # None for greedy
    salt: Id = 0  # requests share KV only within a session and a salt


# The items of buffers. All are little-endian, with no padding.
TOKEN, PARENT, CONFIDENCE = np.dtype("<u4"), np.dtype("<u2"), np.dtype("<f4")
# An ask commits its `tokens` at position `start`, and wants drafts of up to `depth` tokens. They
# need not go on where their chance is below `floor`, and have second choices only with `branch`.
# With `outcomes` 0 they follow the committed text. Otherwise the target is verifying the tree
# `pending`, and they follow that many of its likeliest results.
ASK = np.dtype(
    [
        *(("req", "<u8"), ("start", "<u4"), ("tokens", "<u4"), ("floor", "<f4")),
        *(("depth", "u1"), ("branch", "u1"), ("outcomes", "u1"), ("pending", "u1")),
    ]
)
# A tree also acknowledges the text up to `length`. `done`: nothing more is coming for the ask.
TREE = np.dtype([("req", "<u8"), ("length", "<u4"), ("nodes", "<u2"), ("done", "<u2")])


class TreeUpdate(Struct, tag=6, array_like=True):
    """Target to drafter. Each `ASK` says how many of the other buffers' items are its own."""

    session: Id
    sent_at: Seconds  # on the target's clock; orders updates, and comes back as `Trees.echo`
    lease_s: Seconds  # how long to keep the session, and the requests named here
    due_s: Seconds = 0.0  # when the trees are needed; 0 if that is not known
    opens: Annotated[list[Open], Meta(max_length=MAX_REQUESTS)] = []
    closes: Annotated[list[Id], Meta(max_length=MAX_REQUESTS)] = []
    asks: bytes = b""  # `ASK`, by rising `req`
    tokens: bytes = b""  # `TOKEN`
    pending: bytes = b""  # `TOKEN`
    pending_parents: bytes = b""  # `PARENT`


class Trees(Struct, tag=7, array_like=True):
    """Drafter to target. A request's tree replaces the one before."""

    session: Id
    echo: Seconds  # `sent_at` of the latest update
    held_s: Seconds  # since that update was read
    step_s: Seconds  # from one draft step to the next, queueing included
    prefill_s: Seconds  # per token of prompt
    room: Count  # requests that this target may have open; 0 when paused or draining
    credit: Count  # prompt tokens that it may send now; one Open may overdraw it
    limit: Text = ""  # what keeps it from drafting more: see `config/limits.py`
    lost: Annotated[list[Id], Meta(max_length=MAX_REQUESTS)] = []  # requests that it does not hold
    trees: bytes = b""  # `TREE`, by rising `req`. One with no nodes only acknowledges the text.
    parents: bytes = b""  # `PARENT`: 0 for the text, else 1 + the parent's place in its tree
    tokens: bytes = b""  # `TOKEN`
    confidences: bytes = b""  # `CONFIDENCE`
    key_s: Seconds = 0.0  # for each token of text that a draft row reads, queueing included
    rest_s: Seconds = 0.0  # for which it would not be asked, since its own users have lost enough


ToDrafter = Hello | TreeUpdate
ToTarget = Welcome | Refusal | Trees
