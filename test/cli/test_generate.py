import dataclasses

import pytest

from sglang_spec.cli.client import Client, parse_url
from sglang_spec.cli.errors import CommandError
from sglang_spec.cli.generate import Request
from sglang_spec.cli.load import ask

REQUEST = Request("prompts.jsonl:4", [1, 2, 3], 10)
CHAT = dataclasses.replace(REQUEST, chat={"messages": [], "input_ids": [1, 2, 3]})


def test_whole_and_incremental_streams_give_the_same_answer(serve):
    servers = [serve(), serve("target"), serve("target", incremental=True)]
    plain, *others = (ask(Client(server.url), [REQUEST])[0] for server in servers)
    assert len(plain.output_ids) == 10
    for answer in others:
        assert answer.differs_at(plain) is None
        assert sum(tokens for _, tokens in answer.arrivals) == 10


def test_the_chat_route_tells_what_generate_tells(serve):
    client = Client(serve("target").url)
    direct, chat = ask(client, [REQUEST, CHAT])
    assert (chat.output_ids, chat.text) == (direct.output_ids, direct.text)
    assert sum(tokens for _, tokens in chat.arrivals) == 10
    assert (chat.meta_info["spec_verify_ct"], chat.meta_info["cached_tokens"]) == (3, 2)
    assert ask(Client(serve(wrong_from=4).url), [CHAT])[0].differs_at(chat) == 4


def test_a_difference_in_text_alone_counts_even_in_very_long_events(serve):
    servers = [serve(), serve(suffix="x" * 100_000)]
    short, long = (ask(Client(server.url), [REQUEST])[0] for server in servers)
    assert long.differs_at(short) == 10


@pytest.mark.parametrize(
    ("failure", "message"),
    [("error", "too long"), ("abort", "queue is full|aborted"), ("cut", "ended")],
)
@pytest.mark.parametrize("request_", [REQUEST, CHAT])
def test_a_stream_that_fails_is_no_answer(serve, request_, failure, message):
    with pytest.raises(CommandError, match=f"prompts.jsonl:4 failed: .*({message})"):
        ask(Client(serve(failure=failure).url), [request_])


def test_a_drafter_with_another_tokenizer_is_not_waited_for(serve):
    target = serve("target", drafters=[{"address": "a", "up": False, "reason": "tokenizer: gpt2"}])
    with pytest.raises(CommandError, match="a: tokenizer: gpt2"):
        Client(target.url).wait_for_drafter()


def test_urls_are_taken_as_people_have_them():
    assert parse_url(" host:30000/v1/ ") == "http://host:30000"
    for bad in ("zmq://host:30009", "http://host:port", "http://me:secret@host"):
        with pytest.raises(ValueError, match=r"HTTP address|not in the URL"):
            parse_url(bad)
