"""PARSE is used only on a route whose answer can say so."""

import pytest

CHAT = {"messages": [{"role": "user", "content": "Hello"}]}
OLLAMA = {"model": "", "stream": False, "options": {"num_predict": 8}}


@pytest.mark.parametrize(
    ("path", "body", "is_used"),
    [
        ("/generate", {"text": "Hello", "sampling_params": {"max_new_tokens": 8}}, True),
        ("/v1/completions", {"prompt": "Hello", "max_tokens": 8}, True),
        ("/v1/chat/completions", CHAT | {"max_tokens": 8}, True),
        ("/invocations", CHAT | {"max_tokens": 8}, False),
        ("/api/chat", CHAT | OLLAMA, False),
        ("/api/generate", {"prompt": "Hello"} | OLLAMA, False),
    ],
)
def test_an_answer_is_judged_only_where_it_says_so(target, path, body, is_used):
    with target.counting() as counters:
        response = target.post(path, body | {"custom_params": {"spectre_parse": True}})
    assert response.status_code == 200
    taken = sum(rise for name, rise in counters.items() if name.startswith("parse_requests"))
    assert (taken, "spectre_judged_tokens" in response.text) == (is_used, is_used)
