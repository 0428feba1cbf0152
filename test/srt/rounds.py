"""In the rig's process: a target's rounds in SGLang's own loop, on the fake device."""

import functools
import itertools
import random
from array import array
from unittest import mock

import numpy as np
import torch
from srt import fake_cuda, on_cuda, rig
from srt.shapes import WIDTH, random_layout

from sglang_spec.policy.target.trees import DRAFT
from sglang_spec.srt.target.service import Drafts
from sglang_spec.verify.accept import accept

CONTEXT = 100


def submit(prompt, tokens, **params):
    from sglang.srt.managers.schedule_batch import Req
    from sglang.srt.sampling.sampling_params import SamplingParams

    params = SamplingParams(max_new_tokens=tokens, ignore_eos=True, **params)
    params.normalize(rig.scheduler.tokenizer)
    size = rig.runner.model_config.vocab_size
    req = Req(str(prompt), "", array("q", prompt), params, vocab_size=size)
    req.tokenizer = rig.scheduler.tokenizer
    if params.regex:
        req.grammar = rig.scheduler.grammar_manager.grammar_backend.dispatch_regex(params.regex)
    rig.scheduler._add_request_to_queue(req)
    return req


def serve(reqs, each_turn=lambda: None, most_turns=20):
    """SGLang's own overlap loop, until these requests have ended."""
    from sglang_spec.srt.releases.current import last_result

    scheduler, turn = rig.scheduler, itertools.count()

    def ingest():
        each_turn()
        is_over = all(req.finished() for req in reqs) and not last_result(scheduler)
        assert is_over or next(turn) < most_turns, [req.output_ids for req in reqs]
        scheduler.gracefully_exit = is_over

    with (
        mock.patch.object(scheduler, "ingest_requests", ingest),
        # Tests go on to change SGLang's environment variables.
        mock.patch("sglang.srt.managers.scheduler.freeze_env_reads", create=True),
    ):
        scheduler.run_event_loop()
    scheduler.gracefully_exit = False
    assert scheduler.token_to_kv_pool_allocator.available_size() == scheduler.max_total_num_tokens
    if hasattr(scheduler, "spectre"):
        scheduler.spectre.turn()  # which lets go of them


def turns(device, patch, prompts, tokens, params, most=None):
    """Serves these prompts. Returns their requests, and for each turn of the loop that decodes,
    its counts and how many of its syncs came before its launch. The `most`th ends them."""
    found, launches, model = [], [], rig.runner.forward

    def forward(batch, **options):
        if not batch.forward_mode.is_extend_without_speculative():
            launches.append(len(device.counts.syncs))
        return model(batch, **options)

    def note():
        counts = device.take_counts()
        if launches:
            found.append((counts, launches.pop()))
        for req in reqs if len(found) == most else ():
            req.sampling_params.max_new_tokens = 1

    patch(rig.runner, "forward", forward)
    serve(reqs := [submit(prompt, tokens, **params) for prompt in prompts], note)
    return reqs, found


def steady_round(device, patch, requests, params):
    """The counts of a round in which no request begins or ends."""
    prompts = [range(n, n + CONTEXT) for n in range(requests)]
    return turns(device, patch, prompts, 40, params, most=3)[1][2][0]


class _Drafts:
    """Takes the place of the drafters and of the budget."""

    def __init__(self, device, patch, verify, *, speculates, staged=0):
        self.moves, self.right_moves, self._width = [], [], staged or WIDTH
        worker, service = rig.scheduler.draft_worker, rig.scheduler.spectre
        patch(worker, "runner", verify)
        patch(worker, "head", None)
        patch(worker.hidden_states, "sinks", [])
        patch(service, "begin", lambda progress, begin=service.begin: begin(progress) or staged)
        patch(service, "listen", lambda _last: speculates)
        patch(service, "choose", functools.partial(self._choose, service.choose))
        patch(rig.runner.token_to_kv_pool, "move_kv_cache", device.kernel(self._move))

    def _choose(self, original, progress, *, has_gap):
        """Trees of the full width, whose second branch is right for two tokens."""
        original(progress, has_gap=has_gap)
        if not has_gap:
            return None
        reqs, (contexts, roots) = progress.reqs, progress.ends("cpu")
        self._starts = [(req.kv.req_pool_idx, c) for req, c in zip(reqs, contexts, strict=True)]
        drafts = np.zeros((len(reqs), WIDTH), DRAFT)
        drafts["token"], drafts["parent"][:, 3:5] = np.arange(WIDTH), 2
        drafts["token"][:, [2, 4]] = roots[:, None] + [1, 2]
        most = np.where(np.arange(len(reqs)) * (self._width < WIDTH), 4, WIDTH - 1)
        counts = np.minimum(most, progress.allocated - contexts - 2)
        return Drafts(drafts[:, : 1 + counts.max()], counts, self._width)

    def _move(self, to, source):
        assert all(slots.is_contiguous() for slots in (to, source))
        table = rig.runner.req_to_token_pool.req_to_token.values.tolist()
        pairs = zip(source.tolist(), to.tolist(), strict=True)
        self.moves.append([(a, b) for a, b in pairs if a != b])
        new = [table[row][context:] for row, context in self._starts]
        self.right_moves.append([(row[a], row[b]) for row in new for a, b in ((2, 1), (4, 2))])


def watch(name, params, *, speculates=True, staged=0, packs=False):
    """Three requests, with real logits."""
    with (
        rig.target(name) as verify,
        on_cuda.scheduler(real_size=False) as (device, patch),
    ):
        if packs:  # the graphs' own buffers cannot be put on the fake device
            verify.takes_any_rows, verify.reaches = True, {staged: WIDTH}
        drafts = _Drafts(device, patch, verify, speculates=speculates, staged=staged)
        reqs, found = turns(device, patch, [range(1000, 1005 + n) for n in range(3)], 10, params)
    return {
        "tokens": [[token - req.origin_input_ids[-1] for token in req.output_ids] for req in reqs],
        "syncs": [(counts.syncs[:before], counts.syncs[before:]) for counts, before in found],
        "moves": drafts.moves,
        "right_moves": drafts.right_moves,
    }


def count(requests, params, *, speculates=True):
    """With FlashInfer's masks and Qwen3's vocabulary."""
    with rig.target("flashinfer") as verify, on_cuda.scheduler(real_size=True) as (device, patch):
        _Drafts(device, patch, verify, speculates=speculates)
        return steady_round(device, patch, requests, params)


def _uncounted(device, function, *args, **kwargs):
    counts = device.take_counts()
    function(*args, **kwargs)
    device.counts = counts


def syncs_of_a_prefill(params):
    """Until it has been launched and its tokens are being drawn."""
    from sglang.srt.mem_cache import allocation

    with rig.target("flashinfer") as verify, on_cuda.scheduler(real_size=False) as (device, patch):
        _Drafts(device, patch, verify, speculates=False)
        # On a GPU this is one Triton kernel, and here it would wait.
        write = allocation.write_cache_indices
        patch(allocation, "write_cache_indices", functools.partial(_uncounted, device, write))
        found = []
        device.take_counts()
        serve([submit(range(9), 1, **params)], lambda: found.append(device.take_counts().syncs))
    return found[1]


def syncs_of_accepting(requests, width):
    """For chains. What it sends to the device grows with the square of their width."""
    layout = random_layout("chains", random.Random(0), [width] * requests)
    with fake_cuda.device() as device:
        picks = torch.zeros(requests * width, dtype=torch.int64, device="cuda")
        accept(layout, np.arange(requests * width).reshape(requests, width), picks)
    return device.counts.syncs
