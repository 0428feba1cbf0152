"""Seeded random verify steps, and their masks worked out the slow way."""

import numpy as np

from sglang_spec.verify.layout import Layout

KINDS = ("chains", "trees", "judging")
WIDTH = 8
REAL_VOCABULARY = 151936  # Qwen3's
_PENALTIES = {"frequency_penalty": 0.5, "repetition_penalty": 1.1, "min_new_tokens": 8}
PARAMS = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 0.7, "top_k": 20, "top_p": 0.9},
    "penalised": {"temperature": 0, **_PENALTIES},
    "biased": {"temperature": 0, "logit_bias": {"5": 2.0}},
}


def judging(answer, every, suffix):
    """An answer, and after every few of its tokens a suffix that asks for a verdict so far."""
    tokens, parents = list(answer), [0, *range(len(answer) - 1)]
    for boundary in range(every - 1, len(answer), every):
        parents += [boundary, *range(len(tokens), len(tokens) + len(suffix) - 1)]
        tokens += suffix
    return tokens, parents


def random_tree(kind, rng, count):
    tokens = [rng.randrange(49152) for _ in range(count)]
    if kind == "judging":
        return judging(tokens * 2, rng.randint(2, 4), [5, 6, 7])
    parent = rng.randrange if kind == "trees" else lambda row: row - 1
    return tokens, [0, *map(parent, range(1, count))]


def random_layout(kind, rng, counts):
    trees = [random_tree(kind, rng, count) for count in counts]
    layout = Layout.of(trees, [rng.randint(1, 70) for _ in trees])
    layout.tokens[~layout.real] = -1  # which no model could embed
    return layout


def dense_masks(layout):
    """[width, context + width] for each request. A spare row follows row 0."""
    masks = []
    for parents, context in zip(layout.parents * layout.real, layout.contexts, strict=True):
        masks.append(mask := np.zeros((layout.width, context + layout.width), bool))
        mask[:, : context + 1] = True
        for row in range(layout.width):
            seen = row
            while seen:
                mask[row, context + seen] = True
                seen = parents[seen]
    return masks
