"""What `verify/beam.py` would find in a draft pass, with scripts in place of a model."""

from collections.abc import Sequence

import numpy as np

from sglang_spec.cli.plan.language import CHOICES, Script
from sglang_spec.policy.drafter.passes import DraftPass, PassResult
from sglang_spec.protocol.draft_reqs import DraftReqs


def run_pass(task: DraftPass, reqs: DraftReqs, scripts: Sequence[Script]) -> PassResult:
    (count, first), spares = task.tokens.shape, task.spare_tokens.shape[1]
    total = first + (task.steps - 1) * task.width
    # Worth, position and token: of the rows, and of the spare nodes and the rows' candidates.
    rows, frontier = np.zeros((3, count, total)), np.zeros((3, count, spares + CHOICES * total))
    positions = reqs.forest.position[task.nodes]
    rows[:, :, :first] = task.worth, positions[:, :first], task.tokens
    frontier[:, :, :spares] = task.spare_worth, positions[:, first:], task.spare_tokens
    found, choices = np.zeros((count, total, CHOICES, 2)), np.zeros((count, total), np.int64)
    weights = task.branch[:, None, None] | (np.arange(CHOICES) == 0)
    requests, start = np.arange(count)[:, None], 0
    for end in range(first, total + 1, task.width):
        step = slice(start, end)
        if start:
            chosen = choices[:, step] = (-frontier[0]).argsort(1)[:, : task.width]
            rows[:, :, step] = frontier[:, requests, chosen]
            frontier[0, requests, chosen] = 0
        worth, position, token = rows[:, :, step]
        who, row = worth.nonzero()
        places = reqs.salt[task.rows[who]], position[who, row] + task.offsets[who], token[who, row]
        if nodes := np.array(places, np.int64).T.tolist():
            found[who, start + row] = [scripts[salt].candidates(*node) for salt, *node in nodes]
        new = frontier[:, :, spares + CHOICES * start : spares + CHOICES * end]
        new[0] = (worth[:, :, None] * found[:, step, :, 1] * weights).reshape(count, -1)
        new[1], new[2] = (position + 1).repeat(CHOICES, 1), found[:, step, :, 0].reshape(count, -1)
        start = end
    tokens, confidences = found[..., 0].astype(np.int64), found[..., 1]
    return PassResult(choices[:, first:], rows[0], rows[1].astype(np.int64), tokens, confidences)
