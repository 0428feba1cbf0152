"""What `trees.py` must do, one request and one token at a time. Slow and plain, so it can be read.

A request's *sources* map each source to its tree, and a tree each token that may come next to its
confidence and the tree below it.
"""

from typing import NamedTuple

from sglang_spec.policy.target.calibration import ALONE, OPPOSED, SECONDED
from sglang_spec.protocol.remote_reqs import HEAD, LOOKUP, MEMORY, PREDICTION, REMOTE

NAMES = {
    REMOTE: "remote",
    HEAD: "head",
    LOOKUP: "lookup",
    MEMORY: "memory",
    PREDICTION: "prediction",
}


class Row(NamedTuple):
    survival: float
    token: int
    parent: int
    depth: int
    label: str
    sources: dict  # from here on


def below(sources, token):
    return {source: tree[token][1] for source, tree in sources.items() if token in tree}


def offers(sources):
    """Each token with its source, its standing and its confidence."""
    for source, tree in sources.items():
        others = [own for other, own in sources.items() if other != source and own]
        for token, (confidence, _) in tree.items():
            is_seconded = any(token in own for own in others)
            standing = SECONDED if is_seconded else OPPOSED if others else ALONE
            yield token, source, standing, confidence


def label(sources, token):
    named_by = {source: tree[token][0] for source, tree in sources.items() if token in tree}
    if max(named_by) == HEAD:
        return NAMES[max(sorted(named_by), key=named_by.get)]
    is_both = max(named_by) == LOOKUP and len(named_by) > 1
    return "both" if is_both else NAMES[max(named_by)]


def grow(sources, chance, *, size, room, model_depth, floor, branch):
    """Takes the best offer, `size` times at most. Gives the rows, and what each has unguessed."""
    rows, unguessed, waiting = [Row(1.0, 0, 0, 0, "", sources)], [], []
    while True:
        row, chances = rows[-1], {}
        ended = (REMOTE, HEAD) if row.depth >= model_depth else ()
        live = {source: tree for source, tree in row.sources.items() if source not in ended}
        for token, *offer in offers(live if row.depth < room else {}):
            chances[token] = max(chances.get(token, 0), chance(*offer))
        for token in sorted(chances, key=chances.get, reverse=True)[: None if branch else 1]:
            if (survival := row.survival * chances[token]) >= floor:
                rest = below(live, token)
                waiting.append(
                    Row(survival, token, len(rows) - 1, row.depth + 1, label(live, token), rest)
                )
        is_tip = (row.depth == 0 or REMOTE in live) and not live.get(REMOTE)
        is_open = is_tip and size > 0 and row.depth < room
        unguessed.append(is_open * row.survival * max(0, 1 - sum(chances.values())))
        if not waiting or len(rows) > size:
            return rows, unguessed
        waiting.sort(key=lambda row: row.survival)
        rows.append(waiting.pop())


def follow(rows, tokens):
    """The rows that `tokens` pass through, for as long as they stay in the tree."""
    places, passed = {(row.parent, row.token): n for n, row in enumerate(rows) if n}, [0]
    for token in tokens:
        if (passed[-1], token) not in places:
            break
        passed.append(places[passed[-1], token])
    return passed[1:]
