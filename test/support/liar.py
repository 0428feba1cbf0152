"""A drafter that speaks the protocol well, is quick and sure of itself, and drafts nonsense."""

import random
import threading
import time

from transformers import AutoTokenizer

from sglang_spec.config.access import Access
from sglang_spec.config.address import parse_addresses
from sglang_spec.protocol import messages as m
from sglang_spec.protocol import vocabulary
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
            return m.Welcome(message.session, max(message.versions), "liar", 8192)
        began = time.monotonic()
        drafts = [self._draft(ask) for ask in message.asks if ask.depth]
        self.asks += len(drafts)
        held_s = time.monotonic() - began
        return m.Drafts(message.session, message.sent_at, held_s, 1e-3, 1e-5, 64, 2**20, drafts)

    def _draft(self, ask):
        lie, guesses, path = LIES[self._rng.choice(self._lies)], [], []
        for _ in range(ask.depth):
            tokens = [lie(self._rng, self._size)]
            guesses.append(m.Guess(path, tokens, [1.0]))
            path = path + tokens
        return m.Draft(ask.req, ask.start + len(ask.tokens), guesses, True)


class Ghost(Liar):
    """Writes the same `tokens` after every prompt's first token, and then falls silent."""

    def __init__(self, address, model, tokens):
        super().__init__(address, model)
        self._tokens, self._starts = tokens, {}

    def _reply(self, message):
        for opened in getattr(message, "opens", ()):
            self._starts[opened.req] = opened.length + 1
        return super()._reply(message)

    def _draft(self, ask):
        length = ask.start + len(ask.tokens)
        written = length - self._starts[ask.req]
        rest = self._tokens[written:][: ask.depth] if written >= 0 else []
        guesses = [m.Guess(rest[:i], [token], [1.0]) for i, token in enumerate(rest)]
        return m.Draft(ask.req, length, guesses, True)
