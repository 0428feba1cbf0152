"""What `verify/beam.py` would find in a draft pass, with scripts in place of a model."""

from collections.abc import Sequence

import numpy as np

from sglang_spec.policy.drafter.passes import CANDIDATES, DraftPass, PassResult
from sglang_spec.policy.simulation.language import Script
from sglang_spec.protocol.draft_reqs import DraftReqs


def run_pass(task: DraftPass, reqs: DraftReqs, scripts: Sequence[Script]) -> PassResult:
    found, first = np.zeros((*task.worth.shape, CANDIDATES, 2)), task.widths[0]
    for who, row in np.argwhere(task.worth > 0).tolist():
        if row < first:
            token = task.tokens[who, row]
        else:
            parent, rank = divmod(task.sources[who, row - first], CANDIDATES)
            token = found[who, parent, rank, 0]
        position = int(task.positions[who, row] + task.offsets[who])
        found[who, row] = scripts[reqs.salt[task.rows[who]]].candidates(position, int(token))
    return PassResult(found[..., 0].astype(np.int64), found[..., 1])
