import random

import numpy as np
import pytest
from protocol.world import paths_in
from translation import families

from sglang_spec.protocol import messages as m
from sglang_spec.protocol.arena import Forest
from sglang_spec.translation.trees import Retokenizer
from sglang_spec.translation.vocabulary import Vocabulary


def translated(nodes, into="smollm", most=512, least=0.0):
    """From (parent, spelling, confidence) to the confidence of each path of spellings."""
    parents, spellings, confidences = zip(*nodes, strict=True)
    source, vocabulary = Vocabulary(list(spellings), []), families.vocabulary(into)
    columns = np.add(parents, 1), range(len(nodes)), confidences
    kinds = m.PARENT, m.TOKEN, m.CONFIDENCE
    forest = Forest(np.array([len(nodes)]), *map(np.array, columns, kinds))
    retokenize = Retokenizer(source, vocabulary, covers_tails=True, least=least)
    paths = paths_in(retokenize(forest, [b""], most))
    return {tuple(vocabulary.spellings[t] for t in path): c for path, c in paths.items()}


def test_siblings_that_begin_alike_share_their_first_tokens():
    tree = translated([(-1, b"198", 0.5), (-1, b"197", 0.25), (-1, b" the", 0.125)])
    expected = {(b"1",): 0.75, (b" the",): 0.125, (b"1", b"9"): 1}
    expected |= {(b"1", b"9", b"8"): 2 / 3, (b"1", b"9", b"7"): 1 / 3}
    assert tree == pytest.approx(expected)
    assert list(tree) == list(expected)  # the likeliest sibling first


def test_the_parts_of_a_word_become_one_token():
    nodes = [(-1, b" Ha", 0.5), (0, b"wai", 0.75), (1, b"i", 1.0), (2, b" is", 0.25)]
    assert translated(nodes) == pytest.approx({(b" Hawaii",): 0.375, (b" Hawaii", b" is"): 0.25})


def test_a_word_that_may_end_or_go_on_gives_both_tokens():
    tree = translated([(-1, b" in", 1.0), (0, b" a", 0.5), (0, b"to", 0.25)])
    assert tree == pytest.approx({(b" in",): 0.75, (b" into",): 0.25, (b" in", b" a"): 2 / 3})


def test_an_unlikely_word_is_not_encoded_and_nothing_follows_it():
    nodes = [(-1, b" in", 0.5), (-1, b" at", 0.0625), (0, b" a", 0.5), (1, b" the", 1.0)]
    assert translated(nodes, least=0.1) == pytest.approx({(b" in",): 0.5, (b" in", b" a"): 0.5})


@pytest.mark.parametrize("into", families.NAMES)
def test_every_path_spells_a_path_of_the_original_and_every_leaf_is_spelled(into):
    rng = random.Random(0)
    tokens = families.vocabulary("granite").encode("".join(families.TEXTS).encode())
    pieces = [families.vocabulary("granite").spellings[token] for token in tokens]
    for _ in range(40):
        nodes, texts = [], {-1: b""}
        for node in range(rng.randint(1, 30)):
            nodes.append((rng.randrange(-1, node), rng.choice(pieces), rng.uniform(0.05, 0.3)))
            texts[node] = texts[nodes[-1][0]] + nodes[-1][1]
        tree = translated(nodes, into)
        spelled, leaves = set(map(b"".join, tree)), texts.keys() - {node[0] for node in nodes}
        assert all(any(text.startswith(path) for text in texts.values()) for path in spelled)
        assert {texts[leaf] for leaf in leaves} <= spelled
        assert all(0 < confidence <= 1 for confidence in tree.values())
        assert translated(nodes, into, most=5) == dict(list(tree.items())[:5])
