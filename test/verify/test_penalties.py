import random
import tracemalloc

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from verify.layouts import VOCABULARY, path_to, random_layout, step_rows

from sglang_spec.verify import penalties
from sglang_spec.verify.layout import Layout

SIZE = VOCABULARY + 3
SETTINGS = {
    "frequency": (0.0, [0.1, 0.7, -0.3]),
    "presence": (0.0, [0.3, -1.1]),
    "repetition": (1.0, [1.3, 0.7]),
    "min_new_tokens": (0, range(16)),
}


def decoded(logits, output, request):
    """The logits of plain decoding after this output, whose penalties grow token by token."""
    frequency, presence, scale = torch.zeros(SIZE), torch.zeros(SIZE), torch.ones(SIZE)
    for token in output:
        frequency[token] += request.frequency
        presence[token], scale[token] = request.presence, request.repetition
    logits = logits - (frequency + presence)
    if len(output) < request.min_new_tokens:
        logits[list(request.stop_tokens)] = -torch.inf
    return torch.where(logits < 0, logits * scale, logits / scale)


def random_request(rng, layout, place, names):
    output = [*rng.choices(range(SIZE), k=rng.randrange(12)), layout.tokens[place, 0]]
    settings = {
        name: rng.choice(values) if name in names and rng.random() < 0.8 else neutral
        for name, (neutral, values) in SETTINGS.items()
    }
    stops = rng.sample(range(SIZE), rng.randrange(3))
    cut = rng.randint(0, len(output))
    text = output[:cut], np.array(output[cut:], np.int64)
    return penalties.Penalties(place, object(), *text, **settings, stop_tokens=stops)


def grown(rng, request, layout, place):
    """The same request a round later, when its text ends as the layout's does."""
    output = [*request.output, *request.latest]
    latest = np.array([*rng.choices(range(SIZE), k=rng.randrange(3)), layout.tokens[place, 0]])
    return request._replace(place=place, output=output, latest=latest)


@pytest.mark.parametrize("padded", [False, True], ids=["ragged", "padded"])
@pytest.mark.parametrize("names", [*([name] for name in SETTINGS), list(SETTINGS)], ids="+".join)
def test_each_row_has_the_very_logits_of_plain_decoding_along_its_path(names, padded):
    changed, penalizer, requests = 0, penalties.Penalizer(summed=True), []
    for seed in range(40):
        rng = random.Random(seed)
        layout = random_layout(rng)
        rows, size = step_rows(layout, padded)
        places = [place for place in range(len(rows)) if rng.random() < 0.8]
        staying = rng.sample(requests, rng.randint(0, len(requests)))
        requests = [
            grown(rng, staying.pop(), layout, place)
            if staying
            else random_request(rng, layout, place, names)
            for place in places
        ]
        logits = torch.randn(size, SIZE, generator=torch.Generator().manual_seed(seed))
        expected = logits.clone()
        for request in requests:
            for row in range(layout.counts[request.place]):
                drafts = layout.tokens[request.place, path_to(layout, request.place, row)[1:]]
                own = rows[request.place, row]
                expected[own] = decoded(
                    logits[own], [*request.output, *request.latest, *drafts], request
                )
        changed += not torch.equal(logits, expected)
        penalizer.apply(logits, layout, rows, requests)
        assert torch.equal(logits, expected), seed
    assert changed > 10


class CountingBytes(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.total += sum(t.nbytes for t in tree_leaves(result) if isinstance(t, torch.Tensor))
        return result


def cost_of_a_round(longest):
    """Bytes that torch writes, and the host's peak, for one such answer beside 32 short ones."""
    size, random_tokens = 4096, np.random.default_rng(0).integers
    layout = Layout.of([(list(range(8)), [0, *range(7)])] * 33, [1] * 33)
    rows, penalizer = np.arange(33 * 8).reshape(33, 8), penalties.Penalizer(summed=True)
    outputs = [random_tokens(size, size=n).tolist() for n in (longest, *[20] * 32)]
    logits = torch.zeros(rows.size, size)

    def apply(latest):
        settings = np.array(latest, np.int64), 0.1, 0.0, 1.1, 0, ()
        requests = [penalties.Penalties(n, n, text, *settings) for n, text in enumerate(outputs)]
        penalizer.apply(logits, layout, rows, requests)

    apply([])
    with CountingBytes() as counted:
        tracemalloc.start()
        apply([5, 0])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return counted.total, peak


def test_a_round_costs_no_more_after_32000_tokens_than_after_20():
    cost_of_a_round(20)  # imports what the counting needs
    (written, peak), (long_written, long_peak) = map(cost_of_a_round, (20, 32_000))
    assert long_written == written
    assert long_peak < 1.1 * peak
