"""Seeded random verify steps, and their paths worked out one row at a time."""

import numpy as np

from sglang_spec.verify.layout import Layout

VOCABULARY = 6  # so small that tokens repeat along a path, and random picks are often drafts


def random_tree(rng, most):
    """Siblings have different tokens."""
    tokens, parents = [rng.randrange(VOCABULARY)], [0]
    for _ in range(rng.randrange(most)):
        parent = rng.choice([len(tokens) - 1, rng.randrange(len(tokens))])
        token = rng.randrange(VOCABULARY)
        if (parent, token) not in zip(parents[1:], tokens[1:], strict=True):
            tokens.append(token)
            parents.append(parent)
    return tokens, parents


def random_layout(rng, most=12):
    """Its spare rows hold what the controller leaves there: nodes that the budget has pruned."""
    trees = [random_tree(rng, most) for _ in range(rng.randint(1, 5))]
    whole = Layout.of(trees, [rng.randint(1, 40) for _ in trees])
    counts = [rng.choice([count, rng.randint(1, count)]) for count in whole.counts.tolist()]
    return Layout(whole.tokens, whole.parents, np.array(counts), whole.contexts)


def step_rows(layout, padded):
    """Where each row stands in the step, and the step's size. Spare rows name other rows."""
    sizes = np.full_like(layout.counts, layout.width) if padded else layout.counts
    return (sizes.cumsum() - sizes)[:, None] + np.arange(layout.width), int(sizes.sum())


def real_rows(layout):
    return [(request, row) for request, count in enumerate(layout.counts) for row in range(count)]


def path_to(layout, request, row):
    """The rows from row 0 to this one."""
    return [*path_to(layout, request, layout.parents[request, row]), row] if row else [0]
