"""The sampler's kernels on a GPU. They need torch and Triton, and no SGLang."""

import pytest
import torch

from sglang_spec.verify import candidates, sampling
from support import sampling_cases


def on(device, arguments):
    return [part.to(device) if torch.is_tensor(part) else part for part in arguments]


@pytest.mark.parametrize("size", [5000, 151_936])
def test_a_gpu_draws_the_tokens_that_a_cpu_draws(device, size):
    """A drafter adds the target's noise on its own device, so all devices must agree."""
    case = sampling_cases.draws(100, size)
    assert sampling.draw(*on(device, case)).tolist() == sampling.draw(*case).tolist()


@pytest.mark.parametrize("size", [16, 64])
def test_a_gpu_ranks_candidates_as_a_cpu_does(device, size):
    case = sampling_cases.reranks(100, size)
    there = candidates.rerank(*on(device, case))
    torch.testing.assert_close(on("cpu", there), candidates.rerank(*case), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("count", [16, 64])
def test_a_gpu_finds_the_likeliest_tokens(device, count, dtype):
    logits = sampling_cases.tops(151_936).to(dtype)
    sampling_cases.assert_top(logits, *on("cpu", candidates.top(logits.to(device), count)))


def test_a_draw_does_not_depend_on_the_rest_of_the_batch(device):
    case = on(device, sampling_cases.draws(100, 5000))
    alone = [sampling.draw(*(t[row : row + 1] for t in case)).item() for row in range(100)]
    assert sampling.draw(*case).tolist() == alone


def test_draws_follow_the_filtered_distribution(device):
    draws = 100_000
    probs = torch.tensor([0.05, 0.4, 0.1, 0.25, 0.2], device=device).expand(draws, -1)
    top_ks, top_ps, min_ps = (torch.full((draws,), x, device=device) for x in (4, 0.8, 0.0))
    seeds = torch.arange(draws, device=device)
    tokens = sampling.draw(probs, seeds, seeds * 0, top_ks, top_ps, min_ps)
    expected = torch.tensor([0, 0.4, 0, 0.25, 0.2]) / 0.85
    shares = tokens.bincount(minlength=5).cpu() / draws
    torch.testing.assert_close(shares, expected, atol=0.008, rtol=0)  # five standard deviations
