import random

import numpy as np
import torch
from verify.layouts import path_to, random_layout, real_rows

from sglang_spec.verify.layout import Layout
from sglang_spec.verify.masks import bit_mask, flat_mask


def by_request(contexts, seen):
    """[rows, context + rows] for each request."""
    rows = seen.shape[1]
    mask = flat_mask(np.array(contexts), torch.from_numpy(seen))
    return [p.view(rows, -1).numpy() for p in mask.split([rows * (c + rows) for c in contexts])]


def test_the_mask_is_row_by_row_with_the_context_first():
    layout = Layout.of([([1, 2, 3], [0, 0, 0]), ([1, 2, 3], [0, 0, 1])], [2, 1])
    mask = flat_mask(layout.contexts, torch.from_numpy(layout.seen))
    assert "".join(map(str, mask.int().tolist())) == "".join(
        ["11100", "11110", "11101", "1100", "1110", "1111"]
    )


def test_a_verified_row_sees_its_context_and_its_path():
    for seed in range(50):
        layout = random_layout(random.Random(seed))
        masks = by_request(layout.contexts.tolist(), layout.seen)
        for request, row in real_rows(layout):
            context = layout.contexts[request]
            path = [context + ancestor for ancestor in path_to(layout, request, row)]
            assert masks[request][row].nonzero()[0].tolist() == [*range(context), *path]


def test_a_window_may_hide_cached_keys_and_may_be_longer_than_a_request():
    rng = np.random.default_rng(0)
    for _ in range(50):
        rows, earlier, contexts = rng.integers(1, 5), rng.integers(9), rng.integers(12, size=4)
        seen = rng.random((4, rows, earlier + rows)) < 0.5
        for own, context in zip(seen, contexts, strict=True):
            own[:, : max(0, earlier - context)] = True
        masks = by_request(contexts.tolist(), seen)
        for mask, own, context in zip(masks, seen, contexts, strict=True):
            before = np.ones((rows, context), bool)
            assert np.array_equal(mask, np.hstack((before, own))[:, -(context + rows) :])


def test_the_bit_mask_is_the_flat_one_with_each_request_from_a_new_byte():
    for seed in range(50):
        layout = random_layout(random.Random(seed))
        whole = by_request(layout.contexts.tolist(), layout.seen)
        flat = [own[:count] for own, count in zip(whole, layout.counts, strict=True)]
        flat.append(np.ones((layout.width, 40)))
        counts, lengths = np.array([own.shape for own in flat]).T.copy()
        mask, starts = bit_mask(lengths, counts, layout.seen)
        for own, packed in zip(flat, np.split(mask, starts[0, 1:-1]), strict=True):
            assert len(packed) == -(own.size // -8)
            assert (np.unpackbits(packed, count=own.size, bitorder="little") == own.ravel()).all()
        assert np.diff(starts[1:]).T.tolist() == [list(own.shape) for own in flat]
