"""The operators that stand in for SGLang's own."""

import torch

from sglang_spec.srt.cpu import operators


def test_a_tree_links_candidates_to_their_parents_and_leaves_an_orphan_out():
    # With topk 2, candidates 0 and 1 follow the root, 2 and 3 follow 0, and 4 and 5 follow 1.
    parents = torch.tensor([[-1, 0, 1]] * 2)
    chosen, lengths = torch.tensor([[0, 1, 5], [0, 3, 4]]), torch.tensor([10, 20])
    mask, positions = torch.ones(2 * 4 * 4, dtype=torch.bool), torch.empty(8, dtype=torch.int64)
    _, first_child, next_sibling = links = torch.full((3, 2, 4), -1)
    operators.build_tree_kernel_efficient_cpu(
        parents, chosen, lengths, mask, positions, *links, 2, 2, 4, 1
    )
    assert mask.view(2, 4, 4)[0].tolist() == [
        [1, 0, 0, 0],
        [1, 1, 0, 0],
        [1, 0, 1, 0],
        [1, 0, 1, 1],
    ]
    assert positions[:7].tolist() == [10, 11, 11, 12, 20, 21, 22]
    assert first_child.tolist() == [[1, -1, 3, -1], [1, 2, -1, -1]]
    assert next_sibling.tolist() == [[-1, 2, -1, -1], [-1, -1, -1, -1]]
