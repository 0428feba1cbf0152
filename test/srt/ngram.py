"""In a process of its own: rounds of stock SGLang's NGRAM on the fake device, to compare with.

It takes its CUDA branches. Each of its own kernels counts as one operator, and the corpus, which
works on the host, always offers a chain.
"""

import types
from unittest import mock

import numpy as np
import torch
from srt import on_cuda, rig, rounds
from srt.shapes import WIDTH


def _chains(names, *_texts):
    mask = np.tile(np.tri(WIDTH, dtype=np.int64).ravel(), len(names))
    return np.ones(len(names) * WIDTH, np.int64), mask


def start(model):
    rig.load_plugins()
    with (
        mock.patch("sglang.srt.arg_groups.speculative_hook._disable_overlap_schedule_for_cpu"),
        mock.patch("sglang.srt.speculative.ngram_worker.NgramCorpus") as corpus,
    ):
        corpus.return_value.batch_get = _chains
        rig.launch(model, "NGRAM")


def _accept_none(*, accept_token_num, **_others):
    accept_token_num.zero_()


def count(requests, params):
    from sglang.kernels.cake_kernels import sampling
    from sglang.kernels.ops.speculative import cache_locs
    from sglang.srt.sampling.penaltylib import repetition_penalty
    from sglang.srt.speculative import eagle_utils, ngram_worker, spec_utils

    with on_cuda.scheduler(real_size=True) as (device, patch):

        def fuse(module, name, stand_in=None, tables=()):
            patch(module, name, device.kernel(stand_in or getattr(module, name), tables))

        rig.scheduler.draft_worker._init_preallocated_tensors()
        for module in (ngram_worker, eagle_utils):
            patch(module, "_is_cpu", False)
        patch(sampling, "supports_softmax", lambda _logits: False)  # as on an H100
        coins = eagle_utils._verify_coins  # stock has no seeds, which our CPU platform adds
        unseeded = {"sampling_info": types.SimpleNamespace(sampling_seed=None)}
        patch(eagle_utils, "_verify_coins", lambda **arguments: coins(**arguments | unseeded))
        fuse(ngram_worker, "reconstruct_indices_from_tree_mask_func")
        fuse(cache_locs, "assign_extend_cache_locs_cpu", tables=[1])
        fuse(spec_utils, "fill_accept_out_cache_loc_func")
        fuse(rig.runner.token_to_kv_pool, "move_kv_cache", lambda *_slots: None)
        fuse(repetition_penalty, "apply_scaling_penalties", lambda logits, _scales: logits)
        patch(eagle_utils, "verify_tree_greedy_func", _in_place(device))
        for name in ("top_k_renorm_prob", "top_p_renorm_prob"):
            fuse(eagle_utils, name, lambda probs, _limits: torch.empty_like(probs))
        # It reads only the rows that it reaches.
        probs = "target_probs", "draft_probs"
        fuse(eagle_utils, "tree_speculative_sampling_target_only", _accept_none, probs)
        return rounds.steady_round(device, patch, requests, params)


def _in_place(device):
    def verify(**arguments):
        device.kernel(_accept_none)(**arguments)
        return [arguments[name] for name in ("predicts", "accept_index", "accept_token_num")]

    return verify
