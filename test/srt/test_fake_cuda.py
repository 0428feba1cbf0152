"""The budgets mean something only if the fake device notices what a real one would."""

import pytest


@pytest.mark.parametrize(
    ("source", "syncs"),
    [
        ("x[x[:2]] + torch.tensor(1)", 0),
        ("x[1:3] = 0", 0),
        ("torch.ones(9).to('cuda', non_blocking=True)", 0),
        ("torch.ones(2**15).pin_memory().to('cuda', non_blocking=True)", 0),
        ("torch.ones(2**15).to('cuda', non_blocking=True)", 1),
        ("torch.tensor([1], device='cuda')", 1),
        ("assert x.tolist() == [0, 1, 2, 3, 4, 5]", 1),
        ("assert x[1] and x[2].item() == 2", 2),
        ("x[[1, 2]]", 1),
        ("x[x > 2]", 1),
        ("x[x[:2] + 1] = 7", 1),
        ("x.repeat_interleave(x)", 1),
        ("with torch.inference_mode(): x.nonzero().cpu()", 2),
    ],
)
def test_it_counts_each_wait(rig, source, syncs):
    assert len(rig("fake_cuda:attempt", source).syncs) == syncs


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("x + torch.ones(6)", "two devices"),
        ("torch.cat((x, torch.ones(2)))", "two devices"),
        ("torch.ones(6)[x]", "two devices"),
        ("x.numpy()", "not supported"),
        ("assert x.to('cpu', non_blocking=True)[1] == 1", "AssertionError"),
        ("with torch.cuda.graph(torch.cuda.CUDAGraph()): x.tolist()", "a graph cannot hold"),
    ],
)
def test_it_refuses_what_a_gpu_would_get_wrong(rig, source, error):
    assert error in rig("fake_cuda:attempt", source)


def test_it_counts_kernels_and_their_bytes_but_no_views(rig):
    source = "torch.empty(6, 2**20, device='cuda').to('cuda')[x[:2]].view(2, -1).argmax(1)"
    counts = rig("fake_cuda:attempt", source)
    assert (counts.operators, counts.copies) == (2, 0)
    assert counts.bytes == 3 * (2 * 2**20 * 4) + 2 * (2 * 8)
