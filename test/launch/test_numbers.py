"""A number means the same however it is written, and a bad one is refused by its field's name."""

import re

import pytest

from support import bad_values
from support.served import at_once

# A refusal has `/generate`'s name for a field, or else SGLang's own words, which clients know.
_LENGTH = "max_new_tokens|maximum context length"
NAMES = {
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens"), _LENGTH),
    **dict.fromkeys(("max_new_tokens", "num_predict"), _LENGTH),
    "min_tokens": "min_new_tokens",
    "prompt": "input_ids",
    "data_parallel_rank": "routed_dp_rank",
    "beam_width": "Beam search",
    "lora_path": "LoRA adapter",
    "return_hidden_states": "hidden states",
}
# SGLang's own route fails on any number in these.
NO_NUMBERS = {"response_format", "parameters.text", "parameters.image_data"}


@pytest.mark.parametrize(
    "path",
    [
        "/generate",
        *(pytest.param(p, marks=pytest.mark.slow) for p in bad_values.BODIES if p != "/generate"),
    ],
)
def test_in_every_field(drafter, path):
    def status(field, value):
        case = bad_values.case(drafter, path, {field: value})
        response, name = drafter.post(case.path, case.body), field.rpartition(".")[2]
        is_named = re.search(f"{name}|{NAMES.get(name, name)}", response.text)
        assert response.ok or is_named, (field, value, response.text)
        return response.status_code

    def check(field):
        assert status(field, 2.0) == status(field, 2), field
        assert status(field, [5.0]) == status(field, [5]), field
        assert {status(field, value) for value in (-2, 0.5)} <= {200, 400}, field

    fields = [f for p, f in bad_values.FIELDS if p == path and f not in NO_NUMBERS]
    with drafter.allowing_tracebacks():
        at_once(check, fields, users=8)


def test_in_a_vertex_instance(drafter):
    case = bad_values.case(drafter, "/vertex_generate", {"instances": [{"input_ids": [5.0, 7]}]})
    assert drafter.post(case.path, case.body).ok
