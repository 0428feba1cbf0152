"""The GPU's sampling kernels, with no GPU: interpreted, and compiled for real devices."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from sglang_spec.verify import candidates, sampling
from support import sampling_cases

triton = pytest.importorskip("triton")
kernels = pytest.importorskip("sglang_spec.verify.kernels")


@pytest.fixture(scope="module")
def interpreted():
    """Triton decides that it is interpreted when it is imported, so that takes a process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            yield lambda function, *args: process.submit(function, *args).result()


@pytest.mark.parametrize(("rows", "size"), [(40, 300), (12, 9000)])
def test_a_draw_without_a_sort_is_the_draw_with_one(interpreted, rows, size):
    case = sampling_cases.draws(rows, size)
    assert interpreted(kernels.draw, *case).tolist() == sampling.draw(*case).tolist()


@pytest.mark.parametrize("size", [16, 64])
def test_candidates_are_ranked_alike_on_either_device(interpreted, size):
    case = sampling_cases.reranks(30, size)
    torch.testing.assert_close(interpreted(kernels.rerank, *case), candidates.rerank(*case))


@pytest.mark.parametrize("size", [16, 1500, 40_000])
def test_the_likeliest_tokens_are_found_alike_on_either_device(interpreted, size):
    logits = sampling_cases.tops(size)
    sampling_cases.assert_top(logits, *interpreted(kernels.top, logits, 16))


def test_a_model_that_yields_nan_still_gives_tokens_of_its_vocabulary(interpreted):
    draw, rerank = sampling_cases.draws(3, 50), sampling_cases.reranks(3, 16)
    draw[0].fill_(torch.nan)
    rerank[0].fill_(torch.nan)
    assert interpreted(kernels.draw, *draw).tolist() == sampling.draw(*draw).tolist() == [0] * 3
    for _, tokens in interpreted(kernels.rerank, *rerank), candidates.rerank(*rerank):
        assert torch.equal(tokens.sort().values, rerank[1].sort().values)


@pytest.mark.parametrize("capability", [90, 100])
@pytest.mark.parametrize(
    ("kernel", "types", "block", "warps"),
    [
        ("draw", "*fp32 *i64 *i64 *i32 *fp32 *fp32 *i64 i32", "DRAW_BLOCK", kernels.DRAW_WARPS),
        ("rerank", "*fp32 *i64 *i64 *fp32 *fp32 *i64 i32 i32 fp32", "MOST_CANDIDATES", 4),
        ("top", "*fp32 *fp32 *i64 i32 i32", "TOP_COLUMNS", kernels.TOP_WARPS),
    ],
)
def test_the_kernels_compile_for_an_h100_and_a_b200(capability, kernel, types, block, warps):
    function = getattr(kernels, f"{kernel}_kernel")
    signature = dict(zip(function.arg_names, [*types.split(), "constexpr"], strict=True))
    source = triton.compiler.ASTSource(function, signature, {"BLOCK": getattr(kernels, block)})
    target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
    assert triton.compile(source, target, {"num_warps": warps}).asm["cubin"]
