"""Gives new requests the KV that others of their session and salt hold for the same start."""

from typing import Any

import numpy as np

from sglang_spec.protocol.sessions import DraftSessions

_START = 16  # tokens that must be equal before the rest is worth a look
_MOST_COMPARED = 16


def share_prefixes(sessions: DraftSessions[Any]) -> None:
    reqs = sessions.reqs
    for entry in set(sessions.new_entries) & set(sessions.session_of):
        others, text = sessions.session_of[entry].open_entries(), reqs.texts[entry]
        others = others[
            (reqs["salt"][others] == reqs["salt"][entry]) & (reqs["cached"][others] > 0)
        ]
        length = reqs["length"][entry] - 1  # a draft step must read the last token
        start = min(_START, length)
        others = others[(reqs.texts[others, :start] == text[:start]).all(1)][:_MOST_COMPARED]
        if len(others):
            same = np.logical_and.accumulate(reqs.texts[others, :length] == text[:length], 1)
            counts = np.minimum(same.sum(1), reqs["cached"][others])
            shared = reqs.slots[others[counts.argmax()], : counts.max()]
            reqs.slots[entry, : len(shared)], reqs["cached"][entry] = shared, len(shared)
            reqs.kv.holders[shared] += 1
    sessions.new_entries.clear()
