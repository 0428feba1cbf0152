"""On a drafter: its copies of the targets' requests, with their trees and their KV slots."""

import dataclasses

import numpy as np

from sglang_spec.protocol import messages as m
from sglang_spec.protocol.arrays import Array, ragged, ranks
from sglang_spec.protocol.forest import Forest
from sglang_spec.protocol.texts import Texts

NO_SLOT = 0  # SGLang gives this one to no request


class DraftReqs(Texts):
    """Lengths and positions count in the drafter's own text, which may be an excerpt.

    A request has a tree only while all of its text has KV. A node that has KV has been through
    the model, which gave it its children.
    """

    def __init__(self, capacity: int, max_context: int) -> None:
        super().__init__(capacity, max_context)
        self.id = self.column(0)  # in its session
        self.account = self.column(-1)  # its number
        self.skipped = self.column(0)  # the length of the target's text, less that of ours
        self.salt, self.seed = self.column(0), self.column(0)
        self.sampling = self.column(0.0, 4)  # temperature, which is 0 if greedy; top-k, -p, min-p
        self.expires_at = self.column(0.0)
        # The latest ask. See `messages.Ask`.
        self.depth, self.outcomes = self.column(0), self.column(0)
        self.floor, self.branch = self.column(0.0), self.column(False)
        self._pending = self.column(0, m.MAX_PENDING)  # keys of paths
        self.asked_at = self.column(0.0)  # on the target's clock
        self.due_at, self.due_s = self.column(np.inf), self.column(0.0)
        self.done = self.column(True)
        self.steps = self.column(0)  # that it has had for this ask
        self.unacknowledged, self.grown = self.column(False), self.column(False)
        self.cached = self.column(0)  # tokens of the text that have KV
        self.uploaded = self.column(0)  # of those, the ones whose slots the device knows
        self.slots = np.zeros((capacity, max_context + m.MAX_NODES), np.int32)  # by position
        self.forest, self.node_slots = Forest.empty(), np.zeros(0, np.int64)
        self.offered = np.zeros(0, bool)  # the nodes that are worth sending
        self.released: list[Array] = []  # KV slots, for the owner to free
        self.changed = False  # since the owner last looked

    def open(self, opened: m.Open, account: int, expires_at: float) -> int:
        row = self.add(np.array(opened.tokens, np.int32))
        self.id[row], self.account[row], self.expires_at[row] = opened.req, account, expires_at
        self.skipped[row], self.salt[row] = opened.length - len(opened.tokens), opened.salt
        if s := opened.sampling:
            self.seed[row], self.sampling[row] = s.seed, (s.temperature, s.top_k, s.top_p, s.min_p)
        self.unacknowledged[row] = self.changed = True
        return row

    def release(self, rows: list[int]) -> None:
        if not rows:
            return
        for row in rows:
            self.released.append(self.slots[row, : self.cached[row]].copy())
            self.remove(row)
        self.prune(self.account[self.forest.owner] >= 0)
        self.changed = True

    def follow(self, rows: Array, update: m.TreeUpdate, now: float) -> None:
        """`rows` has the request of each of the update's asks, or -1 for one to ignore."""
        asks = np.frombuffer(update.asks, m.ASK)
        counts = asks["tokens"].astype(np.int64)
        new = asks["start"] + counts - self.skipped[rows] - self.length[rows]
        self.unacknowledged[rows[rows >= 0]] = True
        fresh = (rows >= 0) & (new >= 0) & (self.asked_at[rows] <= update.sent_at)
        owners, places = ragged(counts)
        unknown = fresh[owners] & (places >= (counts - new)[owners])
        keys = self._pending_keys(asks, update)
        rows, asks = rows[fresh], asks[fresh]
        self.append(rows, new[fresh], np.frombuffer(update.tokens, m.TOKEN)[unknown])
        self.depth[rows], self.outcomes[rows] = asks["depth"], asks["outcomes"]
        self.floor[rows], self.branch[rows] = asks["floor"], asks["branch"]
        self._pending[rows], self.asked_at[rows] = keys[fresh], update.sent_at
        self.due_s[rows], self.due_at[rows] = update.due_s, now + (update.due_s or np.inf)
        self.done[rows], self.steps[rows] = asks["depth"] == 0, 0
        self.changed = True

    def _pending_keys(self, asks: Array, update: m.TreeUpdate) -> Array:
        keys = np.zeros((len(asks), m.MAX_PENDING), np.int64)
        if update.pending:
            forest = Forest.from_buffers(asks["pending"], update.pending_parents, update.pending)
            keys[forest.owner, ranks(forest.owner)] = forest.path_keys(forest.position)
        return keys

    def is_verifying(self) -> Array:
        """The requests that have drafts in their target's step."""
        verifying: Array = self._pending[:, 0] != 0
        return verifying

    def is_pending(self) -> Array:
        """The nodes that their target is verifying."""
        forest, width = self.forest, int(self._pending.any(0).sum())
        if not width:
            return np.zeros(len(forest), bool)
        keys = forest.path_keys(forest.position - self.length[forest.owner])
        pending: Array = (self._pending[:, :width].T[:, forest.owner] == keys).any(0)
        return pending

    def add_nodes(self, nodes: Forest) -> None:
        self.forest = self.forest.extended(nodes)
        self.node_slots = np.concatenate((self.node_slots, np.full(len(nodes), NO_SLOT)))

    def commit(self) -> None:
        """Keeps the branches that have turned out right, and rolls the others back."""
        forest = self.forest
        passed = forest.position < self.length[forest.owner]
        if not passed.any():
            return
        right = forest.agrees_with(self)
        kept = (passed & right & (self.node_slots != NO_SLOT)).nonzero()[0]
        self.slots[forest.owner[kept], forest.position[kept]] = self.node_slots[kept]
        self.cached += np.bincount(forest.owner[kept], minlength=self.capacity)
        self.node_slots[kept] = NO_SLOT
        self.prune(right & ~passed)

    def rewind(self, rows: Array, lengths: Array) -> None:
        """Takes tokens off the ends of these texts. One that loses KV loses its tree too."""
        self.length[rows] = lengths
        if len(rows := rows[lengths < self.cached[rows]]):
            for row in rows.tolist():
                self.released.append(self.slots[row, self.length[row] : self.cached[row]].copy())
            self.cached[rows] = self.length[rows]
            self.uploaded[rows] = np.minimum(self.uploaded[rows], self.length[rows])
            self.prune(np.bincount(rows, minlength=self.capacity)[self.forest.owner] == 0)

    def prune(self, kept: Array) -> None:
        self.released.append(self.node_slots[~kept & (self.node_slots != NO_SLOT)])
        nodes = kept.nonzero()[0]
        self.forest, self.node_slots = self.forest.select(nodes), self.node_slots[nodes]
        self.offered = np.zeros(len(nodes), bool)

    def report(self, rows: Array, message: m.Trees) -> None:
        """Writes into `message` the news about these requests, which are by rising id."""
        rows = rows[self.unacknowledged[rows] | self.grown[rows]]
        if not len(rows):
            return
        trees, places = np.zeros(len(rows), m.TREE), np.full(self.capacity, -1)
        trees["req"], trees["done"] = self.id[rows], self.done[rows]
        trees["length"] = self.length[rows] + self.skipped[rows]
        # An ask that needed no step is met by nodes that an earlier one may have had no use for.
        met = self.done[rows] & (self.steps[rows] == 0) & (self.depth[rows] > 0)
        places[rows] = np.where(self.grown[rows] | met, np.arange(len(rows)), -1)
        self.unacknowledged[rows] = self.grown[rows] = False
        owners = places[self.forest.owner]
        nodes = (self.offered & (owners >= 0)).nonzero()[0]
        if len(nodes):
            nodes = nodes[owners[nodes].argsort(kind="stable")][: m.MAX_MESSAGE_NODES]
            sent = dataclasses.replace(self.forest.select(nodes), owner=owners[nodes])
            buffers = sent.to_buffers(len(rows))
            trees["nodes"], message.parents, message.tokens, message.confidences = buffers
        message.trees = trees.tobytes()
