import random

import numpy as np
import pytest
import torch
from verify.layouts import VOCABULARY, random_layout, step_rows

from sglang_spec.verify import accept
from sglang_spec.verify.layout import Layout

every_placement = pytest.mark.parametrize("padded", [False, True], ids=["ragged", "padded"])


def walk(layout, request, pick_after):
    """The rows that plain decoding passes through, one token at a time."""
    count, path = layout.counts[request], [0]
    drafts = {(layout.parents[request, r], layout.tokens[request, r]): r for r in range(1, count)}
    while row := drafts.get((path[-1], pick_after(path[-1]))):
        path.append(row)
    return path


def random_step(seed, padded):
    """A layout, its rows, picks that often name a draft, and the rows that should be reached."""
    rng = random.Random(seed)
    layout = random_layout(rng)
    rows, size = step_rows(layout, padded)
    picks = np.array([rng.randrange(VOCABULARY) for _ in range(size)])
    for request, row in np.ndindex(layout.tokens.shape):
        parent = layout.parents[request, row]
        if parent < layout.counts[request] and rng.random() < 0.7:
            picks[rows[request, parent]] = layout.tokens[request, row]
    paths = [walk(layout, n, lambda row, own=own: picks[own[row]]) for n, own in enumerate(rows)]
    return layout, rows, picks, [own[path] for own, path in zip(rows, paths, strict=True)]


@pytest.mark.parametrize(
    ("picks", "path"),
    [
        ({0: 99}, [0]),
        ({0: 10}, [0]),  # the committed token is no draft of itself
        ({0: 13}, [0]),  # nor is a grandchild
        ({0: 11, 1: 13, 3: 14}, [0, 1, 3]),  # 14 follows the other 13
        ({0: 12, 2: 13, 4: 14, 5: 7}, [0, 2, 4, 5]),
    ],
)
def test_a_draft_is_followed_only_where_it_is_the_targets_own_token(picks, path):
    layout = Layout.of([([10, 11, 12, 13, 13, 14], [0, 0, 0, 1, 2, 4])], [5])
    all_picks = torch.tensor([picks.get(row, 0) for row in range(6)])
    accepted = accept.accept(layout, np.arange(6)[None], all_picks)
    assert accepted.rows[0, : accepted.counts[0]].tolist() == path
    assert accepted.tokens[0, : accepted.counts[0]].tolist() == [picks[row] for row in path]


@every_placement
def test_a_batch_is_accepted_as_its_requests_would_be_token_by_token(padded):
    longest = 0
    for seed in range(300):
        layout, rows, picks, paths = random_step(seed, padded)
        accepted = accept.accept(layout, rows, torch.from_numpy(picks))
        assert accepted.counts.tolist() == list(map(len, paths))
        for request, path in enumerate(paths):
            own, longest = rows[request, : layout.counts[request]], max(longest, len(path))
            assert accepted.rows[request, : len(path)].tolist() == path.tolist()
            assert accepted.tokens[request, : len(path)].tolist() == picks[path].tolist()
            assert accepted.places[request, : len(path)].tolist() == own[: len(path)].tolist()
            # KV is moved for the whole width, so even the rest must keep to the request's rows.
            assert {*accepted.rows[request].tolist(), *accepted.places[request].tolist()} <= {*own}
    assert longest > 5


@every_placement
def test_following_level_by_level_reaches_only_the_accepted_rows(padded):
    for seed in range(200):
        layout, rows, picks, paths = random_step(seed, padded)
        reached, visited = rows[:, 0], []
        while len(reached):
            visited += reached.tolist()
            reached = accept.follow(layout, rows, reached, picks)
        assert sorted(visited) == np.concatenate(paths).tolist()


def test_a_plain_step_is_accepted_as_a_step_with_no_drafts():
    layout, picks = Layout.of([([3], [0])] * 4, [9] * 4), torch.tensor([3, 1, 4, 1])
    general = accept.accept(layout, np.arange(4)[:, None], picks)
    assert all(map(torch.equal, accept.plain(picks), general))
