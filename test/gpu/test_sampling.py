"""The sampler's arithmetic on a GPU. It needs torch, and no SGLang."""

import torch

from sglang_spec.verify import sampling

ROWS, VOCABULARY = 200, 5000


def case():
    torch.manual_seed(0)
    probs = (3 * torch.randn(ROWS, VOCABULARY)).softmax(1)
    return probs, torch.randint(2**62, (ROWS,)), torch.randint(10**5, (ROWS,))


def test_a_gpu_draws_the_tokens_that_a_cpu_draws(device):
    """A drafter adds the target's noise on its own device, so all devices must agree."""
    inputs = case()
    there = sampling.draw(*(tensor.to(device) for tensor in inputs))
    assert there.tolist() == sampling.draw(*inputs).tolist()


def test_a_draw_does_not_depend_on_the_rest_of_the_batch(device):
    inputs = [tensor.to(device) for tensor in case()]
    alone = [sampling.draw(*(t[row : row + 1] for t in inputs)).item() for row in range(ROWS)]
    assert sampling.draw(*inputs).tolist() == alone


def test_draws_follow_the_filtered_distribution(device):
    draws = 100_000
    probs = torch.tensor([0.05, 0.4, 0.1, 0.25, 0.2], device=device).expand(draws, -1)
    top_ks, top_ps, min_ps = (torch.full((draws,), x, device=device) for x in (4, 0.8, 0.0))
    seeds = torch.arange(draws, device=device)
    tokens = sampling.draw(sampling.restrict(probs, top_ks, top_ps, min_ps), seeds, seeds * 0)
    expected = torch.tensor([0, 0.4, 0, 0.25, 0.2]) / 0.85
    shares = tokens.bincount(minlength=5).cpu() / draws
    torch.testing.assert_close(shares, expected, atol=0.008, rtol=0)  # five standard deviations
