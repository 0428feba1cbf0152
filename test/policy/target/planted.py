"""Plants, grows and commits as the planner does, from plain lists."""

import numpy as np

from sglang_spec.policy.target import trees
from sglang_spec.protocol import messages as m
from sglang_spec.protocol.arena import Forest


def forest_of(lists):
    """A node is its parent, its token and its confidence. See `messages.Trees`."""
    nodes, kinds = [node for own in lists for node in own], (m.PARENT, m.TOKEN, m.CONFIDENCE)
    columns = (np.array([node[n] for node in nodes], kind) for n, kind in enumerate(kinds))
    return Forest(np.array(list(map(len, lists))), *columns)


def plant(requests, source, by_entry):
    entries = np.array(list(by_entry))
    requests.plant(source, entries, requests["length"][entries], forest_of(by_entry.values()))


def grow(requests, calibration, sizes, depth=7, floor=0.0, branch=True, with_head=True):
    """For the first entries."""
    arena, entries = (requests.facts, requests.nodes, calibration.tallies), np.arange(len(sizes))
    return trees.grow(*arena, entries, np.array(sizes), depth, floor, branch, with_head)


def block_of(outputs):
    counts = np.array(list(map(len, outputs)))
    tokens = np.zeros((len(counts), max(1, counts.max())), np.int64)
    for row, own in zip(tokens, outputs, strict=True):
        row[: len(own)] = own
    return tokens, counts


def commit(requests, calibration, by_entry):
    arena = requests.facts, requests.texts, requests.nodes, calibration.tallies
    trees.commit(*arena, np.array(list(by_entry)), *block_of(by_entry.values()))
