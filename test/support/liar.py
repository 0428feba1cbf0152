"""A drafter that speaks the protocol well, is quick and sure of itself, and drafts nonsense."""

import random
import threading
import time

import numpy as np
from transformers import AutoTokenizer

from sglang_spec.config.access import Access
from sglang_spec.config.address import parse_addresses
from sglang_spec.protocol import messages as m
from sglang_spec.protocol import vocabulary
from sglang_spec.protocol.compiled import compile_all
from sglang_spec.transport.base import Received
from sglang_spec.transport.connect import listen

LIKELY = (2, 28, 30, 198, 253, 260, 282, 314)  # the end of a turn, and the commonest tokens
LIES = {
    "wrong": lambda rng, size: size - 1,
    "random": lambda rng, size: rng.choice((rng.randrange(size), *LIKELY)),
    "out of range": lambda rng, size: rng.choice((size, size + 1, 2**31 - 1)),
}


def fingerprint(tokenizer):
    return vocabulary.fingerprint(tokenizer.get_vocab(), set(tokenizer.get_added_vocab().values()))


class Liar:
    def __init__(self, address, model, lies=tuple(LIES)):
        compile_all()  # or the first update would wait for the compiler
        self._size = len(AutoTokenizer.from_pretrained(model))
        self._address, self._lies, self._rng = address, lies, random.Random(0)
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self.asks = 0

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()

    def _serve(self):
        transport = listen(parse_addresses(self._address), Access())
        while not self._stop.is_set():
            for event in transport.receive(0.1):
                if isinstance(event, Received):
                    transport.send(event.peer, self._reply(event.message))
        transport.close()

    def _reply(self, message):
        if isinstance(message, m.Hello):
            return m.Welcome(message.session, m.VERSION, "liar", 8192)
        began, asks = time.monotonic(), np.frombuffer(message.asks, m.ASK)
        trees, parents, tokens = [], [], []
        for req, start, count, depth in asks[["req", "start", "tokens", "depth"]].tolist():
            chain = self._draft(req, start + count, depth)
            trees.append((req, start + count, len(chain), True))
            parents += range(len(chain))
            tokens += chain
            self.asks += depth > 0
        held_s = time.monotonic() - began
        return m.Trees(
            *(message.session, message.sent_at, held_s, 1e-3, 1e-5, 64, 2**20),
            trees=np.array(trees, m.TREE).tobytes(),
            parents=np.array(parents, m.PARENT).tobytes(),
            tokens=np.array(tokens, m.TOKEN).tobytes(),
            confidences=np.ones(len(tokens), m.CONFIDENCE).tobytes(),
        )

    def _draft(self, req, length, depth):
        """The tokens that are to follow the first `length` of the request's text."""
        lie = LIES[self._rng.choice(self._lies)]
        return [lie(self._rng, self._size) for _ in range(depth)]


class Ghost(Liar):
    """Writes the same `tokens` after every prompt's first token, and then falls silent."""

    def __init__(self, address, model, tokens):
        super().__init__(address, model)
        self._tokens, self._starts = tokens, {}

    def _reply(self, message):
        for opened in getattr(message, "opens", ()):
            self._starts[opened.req] = opened.length + 1
        return super()._reply(message)

    def _draft(self, req, length, depth):
        written = length - self._starts[req]
        return self._tokens[written:][:depth] if written >= 0 else []
