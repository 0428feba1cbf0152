"""Lets SGLang's own speculative algorithms sample on a CPU, where they would verify greedily."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.speculative import eagle_utils

from sglang_spec.srt.releases import current as release
from sglang_spec.srt.swap import swapped
from sglang_spec.verify import sampling


def sample_rows(
    original: Callable[..., Any], tree: Any, batch: Any, output: Any, *args: Any, **kwargs: Any
) -> Any:
    """Each row's token is drawn as plain decoding would draw it, in place of the likeliest one."""
    info, accept = batch.sampling_info, eagle_utils.verify_tree_greedy_func

    def accept_drawn(*, target_predict: torch.Tensor, **arguments: Any) -> Any:
        owners = torch.arange(len(target_predict)).repeat_interleave(target_predict.shape[1])
        probs = (output.next_token_logits / info.temperatures[owners]).softmax(1)
        filters = (part[owners] for part in (info.top_ks, info.top_ps, info.min_ps))
        seeds = getattr(info, release.SEEDS)[owners]
        drawn = sampling.draw(probs, seeds, tree.positions.long() + 1, *filters)
        return accept(target_predict=drawn.view_as(target_predict), **arguments)

    is_greedy = release.is_all_greedy(info)
    with swapped(eagle_utils, verify_tree_greedy_func=accept if is_greedy else accept_drawn):
        return original(tree, batch, output, *args, **kwargs)
