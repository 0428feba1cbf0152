"""In the rig's process: whole answers on a GPU's backends, from steps that are staged."""

import contextlib
import os
import random
from unittest import mock

import numpy as np
import torch
from srt import rig, rounds

from sglang_spec.policy.target.trees import DRAFT
from sglang_spec.srt.target.service import Drafts
from sglang_spec.srt.target.staging import StagedStep

PROMPTS = [list(range(1000 + n, 1005 + 3 * n)) for n in range(3)]
TOKENS = (22, 9, 16)  # so requests leave the batch one by one
STAGED_WIDTH, OTHER_WIDTH = 4, 3


def _answers():
    pairs = zip(PROMPTS, TOKENS, strict=True)
    rounds.serve(reqs := [rounds.submit(*pair, temperature=0) for pair in pairs], most_turns=40)
    return [[*req.origin_input_ids, *req.output_ids] for req in reqs]


def _drafts(texts, progress, rng, width, verify):
    """Each is right for a random number of tokens. In a tree, a wrong token comes first."""
    reach, requests = verify.reaches.get(width, width), progress.reqs
    trees = verify.takes_trees and width >= verify.tree_width
    (contexts, _), drafts = progress.ends("cpu"), np.zeros((len(requests), reach), DRAFT)
    drafts["parent"][:, 1 + trees :] = [0, *range(1 + trees, reach - 1)][: reach - 1 - trees]
    counts, left = np.zeros(len(requests), np.int64), len(requests) * (width - 1)
    for place in rng.sample(range(len(requests)), len(requests)):
        text = texts[PROMPTS.index(list(requests[place].origin_input_ids))]
        right = text[contexts[place] + 1 :][: rng.randrange(reach - trees)]
        drafts["token"][place, 1 + trees :][: len(right)] = right
        room = progress.allocated[place] - contexts[place] - 2
        counts[place] = max(0, min(room, left, rng.randrange(1, reach)))
        left -= counts[place]
    return Drafts(drafts[:, : 1 + counts.max()], counts, width) if counts.any() else None


def _spoil_unwritten_kv(progress):
    """As a request whose values overflowed would leave its slots to the next."""
    table, pool = rig.runner.req_to_token_pool.req_to_token, rig.runner.token_to_kv_pool
    for req, start in zip(progress.reqs, progress.ends("cpu")[0], strict=True):
        for values in pool.v_buffer:
            values[table[req.kv.req_pool_idx, start : req.kv.kv_allocated_len].long()] = torch.nan


def compare(name, *, graphs=True, context_len=None, **options):
    """Returns whether the answers are the plain ones, and for each step: whether its graph had been
    loaded ahead, if it was packed, and if it had the staged width. Every fourth has another."""
    service, worker, rng = rig.scheduler.spectre, rig.scheduler.draft_worker, random.Random(0)
    steps, widths = [], iter([STAGED_WIDTH, STAGED_WIDTH, STAGED_WIDTH, OTHER_WIDTH] * 10)

    def fill(step, layout, original=StagedStep.fill):
        is_loaded = not step.forward.needs_forward_metadata_init()
        steps.append((is_loaded, layout.width > step.width, step.width == STAGED_WIDTH))
        return original(step, layout)

    with contextlib.ExitStack() as stack:
        patch = rig.patcher(stack)
        patch(worker, "head", None)
        patch(worker.hidden_states, "sinks", [])
        patch(service, "begin", lambda _progress: 0)
        patch(service, "listen", lambda _last: True)
        patch(service, "choose", lambda progress, has_gap: progress.read() and None)
        plain = _answers()
        verify = stack.enter_context(rig.target(name, graphs=True, **options))
        if not graphs:
            patch(type(rig.runner.decode_cuda_graph_runner), "can_run_graph", lambda *_: False)
        if context_len:
            patch(rig.runner.model_config, "context_len", context_len)
        patch(worker, "runner", verify)
        patch(StagedStep, "fill", fill)
        patch(service, "begin", lambda _progress: STAGED_WIDTH)

        def choose(progress, has_gap):
            progress.read()
            _spoil_unwritten_kv(progress)
            return _drafts(plain, progress, rng, next(widths), verify)

        patch(service, "choose", choose)
        is_same = _answers() == plain
    for values in rig.runner.token_to_kv_pool.v_buffer:
        values.nan_to_num_()
    return is_same, steps


def with_ragged_mode(name):
    with mock.patch.dict(os.environ, {"SGLANG_RAGGED_VERIFY_MODE": "compact"}):
        return compare(name)
