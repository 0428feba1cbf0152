import random

import numpy as np
from verify.layouts import path_to, random_layout, real_rows

from sglang_spec.verify.layout import Layout


def test_siblings_share_a_depth():
    tree, chain = ([10, 11, 12, 13, 13, 14], [0, 0, 0, 1, 2, 4]), ([20, 21], [0, 0])
    layout = Layout.of([tree, chain], [5, 9])
    assert layout.tokens[layout.real].tolist() == [10, 11, 12, 13, 13, 14, 20, 21]
    assert layout.depths[layout.real].tolist() == [0, 1, 1, 2, 2, 3, 0, 1]


def test_a_row_sees_its_ancestors_and_itself():
    for seed in range(100):
        layout = random_layout(random.Random(seed), most=40)
        for request, row in real_rows(layout):
            path = path_to(layout, request, row)
            assert layout.seen[request, row].nonzero()[0].tolist() == path
            assert layout.depths[request, row] == len(path) - 1


def test_padding_changes_nothing_that_a_real_row_sees():
    for seed in range(30):
        layout = random_layout(random.Random(seed))
        padded = layout.padded(layout.width + 2)
        assert padded.width == layout.width + 2
        assert np.array_equal(padded.tokens[padded.real], layout.tokens[layout.real])
        assert not padded.tokens[~padded.real].any()
        wider = np.pad(layout.seen[layout.real], ((0, 0), (0, 2)))
        assert np.array_equal(padded.seen[padded.real], wider)
