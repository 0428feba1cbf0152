import pytest
import torch

from sglang_spec.protocol.messages import CANDIDATES, POOL
from sglang_spec.verify import candidates


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [POOL, 5000])
def test_the_best_tokens_are_those_of_topk(dtype, size):
    logits = torch.randn(7, size, generator=torch.Generator().manual_seed(0)).to(dtype)
    scores, tokens = candidates.top(logits, POOL)
    assert torch.equal(scores, logits.topk(POOL).values.float())
    assert torch.equal(scores, logits.gather(1, tokens).float())
    assert all(len(set(row)) == POOL for row in tokens.tolist())


def test_a_model_that_yields_nan_still_proposes_tokens_of_its_vocabulary():
    tokens, _ = candidates.propose(torch.full((2, 50), torch.nan))
    assert tokens.shape == (2, CANDIDATES)
    assert ((tokens >= 0) & (tokens < 50)).all()
