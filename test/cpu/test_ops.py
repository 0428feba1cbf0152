"""Every build that this CPU can run is held to torch's results, and to batch invariance."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from sglang_spec.cpu import native, ops, tuning
from sglang_spec.cpu.tape import NotRecordable, Tape
from sglang_spec.verify.layout import Layout

TOLERANCE = {torch.bfloat16: 2e-2, torch.float16: 3e-3, torch.float32: 1e-4}
every_dtype = pytest.mark.parametrize("dtype", list(TOLERANCE), ids=str)


@pytest.fixture(autouse=True, params=list(native.usable_builds()))
def build(request, monkeypatch):
    monkeypatch.setenv(native.CHOICE_VARIABLE, request.param)
    native.library.cache_clear()
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
    native.library.cache_clear()


def assert_close(ours, reference):
    tolerance = TOLERANCE[ours.dtype]
    torch.testing.assert_close(ours.double(), reference.double(), atol=tolerance, rtol=tolerance)


def packed(tensor):
    weight = ops.Weight(tensor.clone())
    weight.pack()
    return weight


@every_dtype
@pytest.mark.parametrize(("outputs", "inputs"), [(64, 576), (77, 50), (3, 2)])
def test_linear_is_right_and_each_row_ignores_the_others(dtype, outputs, inputs):
    w = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
    x, bias = torch.randn(130, inputs).to(dtype), torch.randn(outputs).to(dtype)
    whole = ops.linear(x, packed(w), bias)
    assert_close(whole, F.linear(x.double(), w.double(), bias.double()))
    assert torch.equal(ops.linear(x, ops.Weight(w), bias), whole)
    for threads in (1, 3):
        torch.set_num_threads(threads)
        for rows in (*range(15), 25):
            assert torch.equal(ops.linear(x[7 : 7 + rows], packed(w), bias), whole[7 : 7 + rows])


@every_dtype
@pytest.mark.parametrize("threads", [1, 2])
def test_tuning_changes_no_result(dtype, threads):
    """The panels do not divide among the streams, and the last panel and turn are not full."""
    torch.set_num_threads(threads)
    kernels = native.library()
    outputs, most = 150 * kernels.panel_width + 3, kernels.tile_rows
    weight, bias = packed(torch.randn(outputs, 70).to(dtype)), torch.randn(outputs).to(dtype)
    x = torch.randn(most + 1, 70).to(dtype)
    before = ops.linear(x, weight, bias, fp32=True)
    for read, rows, spare in itertools.product(tuning.READS, range(1, most + 2), (0, 1)):
        kernels.tune(min(rows, most), spare, *read)
        assert torch.equal(ops.linear(x[:rows], weight, bias, fp32=True), before[:rows])
    tuning.tune([weight])
    assert torch.equal(ops.linear(x[:3], weight, bias, fp32=True), before[:3])


@every_dtype
def test_packing_loses_nothing(dtype):
    w = torch.randn(77, 50).to(dtype)
    weight, ids = packed(w), torch.tensor([0, 33, 76])
    assert torch.equal(ops.embed(ids, weight), w[ids])
    weight.unpack()
    assert torch.equal(weight.tensor, w)


def test_the_coarse_copy_is_close_follows_updates_and_is_used_only_on_request():
    w, x = torch.randn(64, 96).bfloat16(), torch.randn(23, 96).bfloat16()
    x[:, 5] *= 100
    weight = ops.Weight(torch.zeros_like(w))
    weight.keep_coarse_copy(torch.empty(w.numel(), dtype=torch.uint8))
    weight.pack()
    weight.unpack()
    weight.tensor.copy_(w)
    weight.pack()
    exact = ops.linear(x, packed(w), fp32=True)
    with native.library().coarse():
        coarse = ops.linear(x, weight, fp32=True)
    assert 0 < (coarse - exact).norm() < 0.025 * exact.norm()
    assert torch.equal(ops.linear(x, weight, fp32=True), exact)


@every_dtype
@pytest.mark.parametrize("inputs", [4, 50, 100, 576])
def test_each_coarse_row_is_close_whatever_its_size_and_the_other_rows(dtype, inputs):
    w, x = (
        torch.randn(64, inputs).to(dtype),
        torch.randn(27, inputs) * torch.logspace(-2, 2, 27)[:, None],
    )
    x[0], weight = 0, ops.Weight(w.clone())
    weight.keep_coarse_copy(torch.empty(w.numel(), dtype=torch.uint8))
    weight.pack()
    x = x.to(dtype)
    exact = x.float() @ w.float().T
    with native.library().coarse():
        whole = ops.linear(x, weight, fp32=True)
        for rows in range(1, 14):
            assert torch.equal(ops.linear(x[3 : 3 + rows], weight, fp32=True), whole[3 : 3 + rows])
    assert ((whole - exact).norm(dim=1) <= 0.015 * exact.norm(dim=1)).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_outputs_round_as_torch_rounds(dtype):
    a = (torch.randn(4000) * 10 ** torch.linspace(-4, 2.6, 4000)).to(dtype)
    x, w = torch.stack([a, torch.zeros_like(a)], 1), torch.tensor([[300.0, 0], [1e-3, 0]]).to(dtype)
    assert torch.equal(ops.linear(x, ops.Weight(w)), (x.float() @ w.float().T).to(dtype))


@every_dtype
def test_norm_activation_and_rotation_are_right(dtype):
    x, residual, w = (torch.randn(shape).to(dtype) for shape in ((5, 72), (5, 72), (72,)))
    total = x.double() + residual.double()
    normed, summed = ops.rms_norm(x, w, 1e-5, residual)
    assert_close(normed, F.rms_norm(total, [72], w.double(), 1e-5))
    assert_close(summed, total)
    assert_close(ops.silu_and_mul(x), F.silu(x[:, :36].double()) * x[:, 36:].double())

    angles, positions = torch.rand(9, 10) * 6, torch.tensor([0, 8, 3, 3, 1])
    heads = x.double().view(5, 3, 24)
    turned = (
        torch.complex(heads[..., :10], heads[..., 10:20]) * (1j * angles[positions, None]).exp()
    )
    rotated = ops.rotate(x.clone(), positions, torch.cat([angles.cos(), angles.sin()], 1), 24)
    assert_close(rotated, torch.cat([turned.real, turned.imag, heads[..., 20:]], 2).view(5, 72))


def random_tree(random, size):
    return [0] + [int(random.integers(row)) for row in range(1, size)]


@every_dtype
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window", "cap"),
    [(4, 4, 64, -1, 0.0), (6, 2, 20, -1, 0.0), (2, 1, 128, 9, 5.0)],
)
@pytest.mark.parametrize("earlier", [0, 6], ids=["verify", "draft"])
def test_a_tree_node_attends_exactly_as_a_decoded_token(
    dtype, heads, kv_heads, size, window, cap, earlier
):
    """On a drafter, the tree's `earlier` nodes are cached already."""
    random = np.random.default_rng(1)
    prefixes, counts = [5, 0, 70, 31, 9], [60, 3, 12, 1, 150]
    width = earlier + max(counts)
    forked = [0, *range(89), 4, *range(90, width - 1)]  # hides whole panels of keys
    parents = np.array([*(random_tree(random, width) for _ in range(3)), forked])
    trees = Layout(parents, parents, np.full(4, width), np.zeros(4, int)).seen
    masks = [np.tri(counts[0], dtype=bool), *trees[:, earlier:]]  # the first request has none
    table = torch.randperm(850, dtype=torch.int32).view(5, 170)
    pool = tuple(torch.randn(2, 850, kv_heads, size).to(dtype))
    q = torch.randn(sum(counts), heads * size).to(dtype)
    new = tuple(torch.randn(2, sum(counts), kv_heads, size).to(dtype))
    settings = {"scale": size**-0.5, "window": window, "cap": cap}

    cached = [prefixes[0], *(prefix + earlier for prefix in prefixes[1:])]
    step = ops.AttentionStep(table, range(5), cached, counts, torch.tensor(trees[:, earlier:]))
    together = iter(enumerate(ops.attend(q, new, pool, step, **settings)))
    for slots, prefix, start, count, mask in zip(
        table, prefixes, cached, counts, masks, strict=True
    ):
        for own, sees in enumerate(mask[:count]):
            row, result = next(together)
            assert torch.equal(pool[1][slots[start + own]], new[1][row])
            seen = torch.cat([slots[:prefix], slots[prefix + sees.nonzero()[0]]])
            alone = ops.AttentionStep(seen[None], [0], [len(seen) - 1], [1])
            assert torch.equal(
                ops.attend(q[row : row + 1], None, pool, alone, **settings)[0], result
            )

            seen = seen if window < 0 else seen[-window - 1 :]
            k, v = (part[seen].double().repeat_interleave(heads // kv_heads, 1) for part in pool)
            scores = torch.einsum("hd,khd->hk", q[row].double().view(heads, size), k) * size**-0.5
            scores = cap * (scores / cap).tanh() if cap else scores
            assert_close(result, torch.einsum("hk,khd->hd", scores.softmax(1), v).flatten())


def test_a_tape_repeats_a_function_for_any_number_of_tokens():
    table, up = (packed(torch.randn(shape).bfloat16()) for shape in ((40, 16), (64, 16)))
    scale = torch.randn(8).bfloat16()

    def forward(ids, _positions):
        x = ops.embed(ids, table)
        for _ in range(3):
            wide = ops.linear(x, up)[:, 16:48]
            x = ops.silu_and_mul(ops.rms_norm(wide.reshape(-1, 8), scale, 1e-5)[0].view(wide.shape))
        return x

    tape = Tape(forward, tokens=3)
    for tokens in (1, 3, 200):
        ids = torch.randint(40, (tokens,))
        assert torch.equal(tape.replay(ids, ids, native.TapeStep()), forward(ids, ids))


def test_a_tape_keeps_earlier_states_that_are_returned_too():
    table, up = (packed(torch.randn(shape).bfloat16()) for shape in ((40, 16), (16, 16)))

    def forward(ids, _positions):
        first = ops.embed(ids, table)
        return ops.linear(ops.linear(first, up), up), [first]

    ids = torch.arange(5)
    replayed = Tape(forward, tokens=3).replay(ids, ids, native.TapeStep())
    torch.testing.assert_close(replayed, forward(ids, ids), rtol=0, atol=0)


@pytest.mark.parametrize("extra", [lambda x: x * 2, lambda x: x[1:], lambda x: {"x": x}])
def test_a_tape_refuses_what_it_cannot_repeat(extra):
    table = packed(torch.randn(40, 16).bfloat16())
    with pytest.raises(NotRecordable):
        Tape(lambda ids, _: extra(ops.embed(ids, table)), tokens=3)


@every_dtype
@pytest.mark.parametrize(("most_rank", "inputs"), [(16, 64), (5, 33)])
def test_each_row_gets_its_own_adapter_whatever_the_others_have(dtype, most_rank, inputs):
    offsets, ranks, slots = [0, 40, 47, 90], [0, most_rank, 3], [1, 1, 0, 2, 1, 2, 2]
    down = (torch.randn(3, 3 * most_rank, inputs) / inputs**0.5).to(dtype)
    up, x = torch.randn(3, 90, most_rank).to(dtype) / 4, torch.randn(7, inputs).to(dtype)
    base = torch.randn(7, 90).to(dtype)
    adapters = torch.tensor([[slot, ranks[slot], 0.5] for slot in slots])

    def adapted(rows):
        y, bounds = base[rows].clone(), torch.tensor(offsets, dtype=torch.int32)
        ops.add_adapters(y, x[rows], down, up, bounds, adapters[rows])
        return y

    expected = base.float().clone()
    for row, slot in enumerate(slots):
        for part, (start, end) in enumerate(itertools.pairwise(offsets)):
            own = down[slot, part * ranks[slot] : (part + 1) * ranks[slot]].float()
            change = up[slot, start:end, : ranks[slot]].float() @ own @ x[row].float()
            expected[row, start:end] += 0.5 * change
    assert_close(whole := adapted(slice(7)), expected)
    assert torch.equal(whole, torch.cat([adapted(slice(row, row + 1)) for row in range(7)]))
    assert torch.equal(whole[2], base[2])
