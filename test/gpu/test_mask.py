"""Our masks in FlashInfer's own kernel. It needs torch and FlashInfer, and no SGLang."""

import itertools
import random

import pytest
import torch
from srt.shapes import KINDS, WIDTH, dense_masks, random_layout

from sglang_spec.verify.masks import flat_mask

HEADS, KV_HEADS, SIZE, SLOTS = 8, 2, 128, 1024


@pytest.fixture(scope="module")
def wrapper(device):
    import flashinfer

    workspace = torch.empty(2**27, dtype=torch.uint8, device=device)
    return flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend="fa2")


@pytest.mark.parametrize("kind", KINDS)
def test_flashinfer_agrees_with_dense_attention(wrapper, device, kind):
    from srt.references import attend

    def integers(values):
        return torch.tensor(list(values), dtype=torch.int32, device=device)

    for seed in range(8):
        torch.manual_seed(seed)
        rng = random.Random(seed)
        layout = random_layout(kind, rng, rng.choices(range(1, WIDTH + 1), k=rng.randint(1, 5)))
        counts = [layout.width] * len(layout.counts)
        lengths = (layout.contexts + layout.width).tolist()
        slots = integers(torch.randperm(SLOTS)[: sum(lengths)].tolist())
        q = torch.randn(sum(counts), HEADS, SIZE, device=device).bfloat16()
        keys, values = torch.randn(2, SLOTS, KV_HEADS, SIZE, device=device).bfloat16()
        wrapper.begin_forward(
            integers(itertools.accumulate(counts, initial=0)),
            integers(itertools.accumulate(lengths, initial=0)),
            slots,
            integers([1] * len(lengths)),
            *(HEADS, KV_HEADS, SIZE, 1),
            q_data_type=q.dtype,
            custom_mask=flat_mask(layout.contexts, torch.from_numpy(layout.seen).to(device)),
        )
        actual = wrapper.forward(q, (keys, values), causal=True, sm_scale=SIZE**-0.5)
        parts = zip(q.split(counts), slots.split(lengths), dense_masks(layout), strict=True)
        expected = [
            attend(rows, keys[own], values[own], torch.from_numpy(mask).to(device), SIZE**-0.5)
            for rows, own, mask in parts
        ]
        torch.testing.assert_close(actual, torch.cat(expected), atol=2e-2, rtol=2e-2)
