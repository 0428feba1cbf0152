"""In the rig's process: whole answers on a GPU's backends, from steps that are staged."""

import contextlib
import random

import numpy as np
from srt import rig, rounds

from sglang_spec.policy.target.trees import DRAFT
from sglang_spec.srt.target.staging import StagedStep

PROMPTS = [list(range(1000 + n, 1005 + 3 * n)) for n in range(3)]
TOKENS = (22, 9, 16)  # so requests leave the batch one by one
STAGED_WIDTH, OTHER_WIDTH = 4, 3


def _answers():
    pairs = zip(PROMPTS, TOKENS, strict=True)
    rounds.serve(reqs := [rounds.submit(*pair, temperature=0) for pair in pairs], most_turns=40)
    return [[*req.origin_input_ids, *req.output_ids] for req in reqs]


def _drafts(texts, progress, rng, width, trees):
    """Each is right for a random number of tokens. In a tree, a wrong token comes first."""
    (contexts, _), drafts = progress.ends("cpu"), np.zeros((len(progress.reqs), width), DRAFT)
    drafts["parent"][:, 1 + trees :] = [0, *range(1 + trees, width - 1)]
    for own, req, context in zip(drafts, progress.reqs, contexts, strict=True):
        text = texts[PROMPTS.index(list(req.origin_input_ids))]
        right = text[context + 1 :][: rng.randrange(width - trees)]
        own["token"][1 + trees :][: len(right)] = right
    return drafts, np.clip(progress.allocated - contexts - 2, 0, width - 1)


def compare(name):
    """Returns whether the answers are the plain ones, and for each step that was staged and used,
    whether its graph had been loaded ahead. Every fourth step has another width after all."""
    service, worker, rng = rig.scheduler.spectre, rig.scheduler.draft_worker, random.Random(0)
    loaded, widths = [], iter([STAGED_WIDTH, STAGED_WIDTH, STAGED_WIDTH, OTHER_WIDTH] * 10)

    def fill(step, layout, original=StagedStep.fill):
        loaded.append(not step.forward.needs_forward_metadata_init())
        return original(step, layout)

    with contextlib.ExitStack() as stack:
        patch = rig.patcher(stack)
        patch(worker, "head", None)
        patch(worker.hidden_states, "sinks", [])
        patch(service, "begin", lambda _progress: 0)
        patch(service, "listen", lambda _last: True)
        patch(service, "choose", lambda progress, has_gap: progress.read() and None)
        plain = _answers()
        verify = stack.enter_context(rig.target(name, graphs=True))
        patch(worker, "runner", verify)
        patch(StagedStep, "fill", fill)
        patch(service, "begin", lambda _progress: STAGED_WIDTH)

        def choose(progress, has_gap):
            progress.read()
            return _drafts(plain, progress, rng, next(widths), verify.takes_trees)

        patch(service, "choose", choose)
        return _answers() == plain, loaded
