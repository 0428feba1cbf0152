"""On a target: its requests as their drafters know them, and the trees that have come for them."""

import numpy as np

from sglang_spec.protocol import messages as m
from sglang_spec.protocol.arrays import Array, ragged
from sglang_spec.protocol.forest import Forest
from sglang_spec.protocol.texts import Texts

NO_LINK = -1
_MOST_UNREAD = 96  # tokens. A drafter that has rested for longer needs a prefill.


class RemoteReqs(Texts):
    """All of a target's links write to the one table."""

    def __init__(self, capacity: int, window: int, vocab_size: int) -> None:
        super().__init__(capacity, window)
        self._vocab_size = vocab_size
        self.link = self.column(NO_LINK)  # its number
        self.id = self.column(0)  # on that link
        self.skipped = self.column(0)  # tokens that the drafter's excerpt leaves out
        self.acknowledged = self.column(0)
        self.lost = self.column(False)  # by the drafter, or with it
        # The latest ask. See `messages.Ask`.
        self.depth, self.outcomes = self.column(0), self.column(0)
        self.floor, self.branch = self.column(0.0), self.column(False)
        self.pending_count = self.column(0)
        self.pending = self.column(0, m.MAX_PENDING)
        self.pending_parents = self.column(0, m.MAX_PENDING)
        self.asked_at, self.asked_length = self.column(0.0), self.column(-1)
        self.unsent = self.column(False)
        self.done = self.column(False)  # nothing more is coming for it
        self._tree = self.column(0)  # the number of the message that brought its tree
        self._tree_length = self.column(0)
        self.messages = 0  # that brought trees
        self._forest = Forest.empty()
        self._brought_by = np.zeros(0, np.int64)  # for each node
        self._arrived: list[tuple[Array, Array, m.Trees]] = []

    def is_ready(self, rows: Array | int) -> Array:
        """Whether the drafter has read the prompt and most of the text since, by its tree."""
        unread = self.length[rows] - self._tree_length[rows]
        ready: Array = (self._tree[rows] > 0) & (unread <= _MOST_UNREAD)
        return ready

    def detach(self, rows: Array | int, *, lost: bool) -> None:
        self.link[rows], self.lost[rows] = NO_LINK, lost
        self.depth[rows] = self._tree[rows] = self.skipped[rows] = 0
        self.unsent[rows] = False

    def take_trees(self, rows: Array, trees: Array, message: m.Trees) -> None:
        """`rows` has the request of each of the message's `trees`, or -1 for one to ignore."""
        taken = (rows >= 0) & (trees["nodes"] > 0)
        if taken.any():
            self.messages += 1
            self._tree[rows[taken]] = self.messages
            self._tree_length[rows[taken]] = trees["length"][taken]
            self._arrived.append((rows, trees["nodes"].astype(np.int64), message))

    def merge(self) -> None:
        """Call after handing over all that has arrived, so that a flood costs one pass."""
        if not self._arrived:
            return
        old = self._forest.select((self._brought_by == self._tree[self._forest.owner]).nonzero()[0])
        parts, nodes = [(old.owner, old.parent, old.token, old.confidence)], len(old)
        for number, arrival in enumerate(self._arrived, self.messages - len(self._arrived) + 1):
            parts.append(self._columns_of(*arrival, number, nodes))
            nodes += len(parts[-1][0])
        self._arrived = []
        columns = map(np.concatenate, zip(*parts, strict=True))
        self._forest = self._possible(Forest.at(self._tree_length, *columns))
        self._brought_by = self._tree[self._forest.owner]

    def _columns_of(
        self, rows: Array, counts: Array, message: m.Trees, number: int, start: int
    ) -> tuple[Array, Array, Array, Array]:
        """Only of the trees that no later message has replaced."""
        trees, places = ragged(counts * ((rows >= 0) & (self._tree[rows] == number)))
        nodes = (counts.cumsum() - counts)[trees] + places
        parent = np.frombuffer(message.parents, m.PARENT)[nodes]
        parent = np.where(parent > 0, start + np.arange(len(trees)) - places + parent - 1, -1)
        token = np.frombuffer(message.tokens, m.TOKEN)[nodes]
        return rows[trees], parent, token, np.frombuffer(message.confidences, m.CONFIDENCE)[nodes]

    def _possible(self, forest: Forest) -> Forest:
        """Leaves siblings real and distinct, with confidences that add up to 1 at most."""
        family = np.where(forest.parent < 0, forest.owner, self.capacity + forest.parent)
        keys, real = family << 32 | forest.token, forest.token < self._vocab_size
        ordered = np.sort(keys)
        if not real.all() or (ordered[1:] == ordered[:-1]).any():
            first = np.zeros(len(forest), bool)
            first[np.unique(keys, return_index=True)[1]] = True
            kept = forest.along_paths(np.logical_and, real & first).nonzero()[0]
            forest, family = forest.select(kept), family[kept]
        forest.confidence[:] /= np.bincount(family, forest.confidence).clip(1)[family]
        return forest

    def drafts(self, rows: Array) -> Forest:
        """What still lies ahead of these requests' texts. Its owners are places in `rows`."""
        forest, places = self._forest, np.full(self.capacity, -1)
        if not len(forest):
            return forest
        places[rows] = np.where(self.is_ready(rows), np.arange(len(rows)), -1)
        ahead = (forest.position >= self.length[forest.owner]) & (places[forest.owner] >= 0)
        found = forest.select((ahead & forest.agrees_with(self)).nonzero()[0])
        found.owner[:] = places[found.owner]
        return found
