"""The operators of `sgl_kernel` that speculation needs on a CPU: ours, NGRAM and STANDALONE.

Each fills its output arguments. They handle a few dozen numbers, so plain Python will do.
"""

import torch
from torch import Tensor

__all__ = [
    "assign_draft_cache_locs_contiguous_cpu",
    "assign_extend_cache_locs_cpu",
    "assign_req_to_token_pool_cpu",
    "build_tree_kernel_efficient_cpu",
    "fill_accept_out_cache_loc_cpu",
    "fill_bonus_tokens_cpu",
    "reconstruct_indices_from_tree_mask",
    "verify_tree_greedy_cpu",
]


def _cells(rows: Tensor, starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """The indices of table[rows[i], starts[i]:ends[i]], for one i after the other."""
    counts = (ends - starts).long()
    shifts = (starts - (counts.cumsum(0) - counts)).repeat_interleave(counts)
    return rows.repeat_interleave(counts), torch.arange(len(shifts)) + shifts


def assign_req_to_token_pool_cpu(
    rows: Tensor, table: Tensor, starts: Tensor, ends: Tensor, slots: Tensor, _width: int
) -> None:
    cells = _cells(rows, starts, ends)
    table[cells] = slots[: len(cells[0])].to(table.dtype)


def assign_extend_cache_locs_cpu(
    rows: Tensor, table: Tensor, starts: Tensor, ends: Tensor, slots: Tensor, _width: int
) -> None:
    found = table[_cells(rows, starts, ends)]
    slots[: len(found)] = found


def assign_draft_cache_locs_contiguous_cpu(
    rows: Tensor, table: Tensor, starts: Tensor, slots: Tensor, width: int, topk: int, steps: int
) -> None:
    assign_extend_cache_locs_cpu(rows, table, starts, starts + topk * steps, slots, width)


def fill_bonus_tokens_cpu(accepted: Tensor, lengths: Tensor, bonus: Tensor, width: int) -> None:
    bonus.copy_(accepted.view(-1, width)[torch.arange(len(lengths)), lengths - 1])


def fill_accept_out_cache_loc_cpu(accepted: Tensor, slots: Tensor, packed: Tensor) -> None:
    found = slots[accepted[accepted >= 0].long()]
    packed[: len(found)] = found


def reconstruct_indices_from_tree_mask(
    mask: Tensor,
    lengths: Tensor,
    positions: Tensor,
    index: Tensor,
    first_child: Tensor,
    next_sibling: Tensor,
    batch_size: int,
    width: int,
) -> None:
    """mask: [batch, width, width], true at a row's ancestors and itself."""
    rows = torch.arange(width)
    above = mask.view(batch_size, width, width) & (rows[:, None] > rows)
    positions.copy_((lengths[:, None] + above.sum(2)).view_as(positions))
    index.copy_(torch.arange(batch_size * width).view_as(index))
    children, siblings = ([[-1] * width for _ in range(batch_size)] for _ in range(2))
    for owner, parents in enumerate(((above * (rows + 1)).amax(2) - 1).tolist()):
        for row, parent in reversed(list(enumerate(parents))):
            if parent >= 0:
                siblings[owner][row], children[owner][parent] = children[owner][parent], row
    first_child.copy_(torch.tensor(children))
    next_sibling.copy_(torch.tensor(siblings))


def build_tree_kernel_efficient_cpu(
    parents: Tensor,
    chosen: Tensor,
    lengths: Tensor,
    mask: Tensor,
    positions: Tensor,
    index: Tensor,
    first_child: Tensor,
    next_sibling: Tensor,
    topk: int,
    _steps: int,
    width: int,
    _mask_mode: int,
) -> None:
    """chosen: [batch, width - 1], the candidates that follow the root, in rising order.

    Candidates are numbered in groups of `topk` siblings. The first group's parent is the root, and
    `parents` [batch, groups] has those of the others.
    """
    trees = mask.view(-1, width, width).copy_(torch.eye(width)).numpy()
    for sees, groups, candidates in zip(trees, parents.tolist(), chosen.tolist(), strict=True):
        rows = {-1: 0}
        for row, candidate in enumerate(candidates, 1):
            parent = groups[candidate // topk] if candidate >= topk else -1
            if parent in rows:  # on a tie of scores, SGLang may choose a child without its parent
                sees[row] |= sees[rows[parent]]
                rows[candidate] = row
    links = index, first_child, next_sibling
    reconstruct_indices_from_tree_mask(mask, lengths, positions, *links, len(trees), width)


def verify_tree_greedy_cpu(
    *,
    predicts: Tensor,
    accept_index: Tensor,
    accept_token_num: Tensor,
    candidates: Tensor,
    retrive_index: Tensor,
    retrive_next_token: Tensor,
    retrive_next_sibling: Tensor,
    target_predict: Tensor,
) -> None:
    """The misspelt names are SGLang's."""
    parts = (candidates, target_predict, retrive_next_token, retrive_next_sibling)
    trees = zip(*(part.tolist() for part in parts), strict=True)
    for owner, (tokens, picks, children, siblings) in enumerate(trees):
        path, row = [0], children[0]
        while row >= 0 and len(path) < accept_index.shape[1]:
            if tokens[row] == picks[path[-1]]:
                path.append(row)
                row = children[row]
            else:
                row = siblings[row]
        places = retrive_index[owner, path]
        accept_index[owner, : len(path)] = places
        predicts[places] = target_predict[owner, path].to(predicts.dtype)
        accept_token_num[owner] = len(path) - 1
