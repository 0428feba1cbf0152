import random

import numpy as np
import pytest
import torch
from verify.layouts import VOCABULARY, path_to, random_layout, step_rows

from sglang_spec.verify import penalties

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
    return penalties.Penalties(place, np.array(output), **settings, stop_tokens=stops)


@pytest.mark.parametrize("padded", [False, True], ids=["ragged", "padded"])
@pytest.mark.parametrize("names", [*([name] for name in SETTINGS), list(SETTINGS)], ids="+".join)
def test_each_row_has_the_very_logits_of_plain_decoding_along_its_path(names, padded):
    changed = 0
    for seed in range(40):
        rng = random.Random(seed)
        layout = random_layout(rng)
        rows, size = step_rows(layout, padded)
        places = [place for place in range(len(rows)) if rng.random() < 0.8]
        requests = [random_request(rng, layout, place, names) for place in places]
        logits = torch.randn(size, SIZE, generator=torch.Generator().manual_seed(seed))
        expected = logits.clone()
        for request in requests:
            for row in range(layout.counts[request.place]):
                drafts = layout.tokens[request.place, path_to(layout, request.place, row)[1:]]
                own = rows[request.place, row]
                expected[own] = decoded(logits[own], [*request.output, *drafts], request)
        changed += not torch.equal(logits, expected)
        penalties.apply(logits, layout, rows, requests)
        assert torch.equal(logits, expected), seed
    assert changed > 10
