import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from translation import families
from translation.families import NAMES, TEXTS

from sglang_spec.translation import chat
from sglang_spec.translation.describe import describe_tokenizer

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
CONVERSATION = [
    {"role": "user", "content": "Why is the sky blue?"},
    {"role": "assistant", "content": "Because of scattering."},
    {"role": "user", "content": "Say more."},
]
INSTRUCTED = [{"role": "system", "content": "Be brief."}, *CONVERSATION]


@pytest.mark.parametrize("name", NAMES)
def test_texts_get_the_tokens_that_the_real_tokenizer_gives(name):
    tokenizer, vocabulary = families.tokenizer(name), families.vocabulary(name)
    for text in TEXTS:
        tokens = tokenizer.encode(text, add_special_tokens=False)
        assert vocabulary.spell(tokens).decode().lstrip() == tokenizer.decode(tokens).lstrip()
        assert list(vocabulary.encode(vocabulary.spell(tokens))) == tokens


@pytest.mark.parametrize("name", ["granite", "tekken", "sentencepiece"])
def test_any_bytes_come_back_as_they_were(name):
    """Also parts of characters, and what the tokenizer's own normaliser would change."""
    vocabulary = families.vocabulary(name)

    @seeded
    @given(st.text() | st.sampled_from(TEXTS), st.binary(max_size=4), st.data())
    def check(text, stray, data):
        raw = text.encode() + stray
        raw = raw[data.draw(st.slices(len(raw)))]
        assert vocabulary.spell(vocabulary.encode(raw)) == raw

    check()


def test_special_tokens_go_by_name_and_are_text_where_they_are_unknown():
    sentencepiece, smollm = map(families.vocabulary, ("sentencepiece", "smollm"))
    think = sentencepiece.ids[b"<think>"]
    assert think in sentencepiece.encode(b"So.<think>\n")
    assert smollm.spell(tokens := smollm.encode(sentencepiece.spell([think]))) == b"<think>"
    assert len(tokens) > 1


def test_a_tokenizer_that_cannot_be_spelled_is_not_described(caplog):
    class WordPiece:
        def get_vocab(self):
            return {"play": 0, "##ing": 1}

    assert describe_tokenizer(WordPiece()) is None
    assert "cannot translate" in caplog.text


def prompt(name, messages):
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": False}
    tokens = families.tokenizer(name).apply_chat_template(messages, **options)
    return families.vocabulary(name).spell(tokens)


def rewritten(text, target, drafter):
    return chat.rewrite(text, families.data(target), chat.with_plain_turns(families.data(drafter)))


@pytest.mark.parametrize(
    ("target", "drafter", "messages"),
    [
        ("smollm", "granite", INSTRUCTED),
        ("granite", "smollm", INSTRUCTED),
        ("tekken", "smollm", CONVERSATION),
        ("tekken", "granite", CONVERSATION[:1]),
        ("smollm", "tekken", INSTRUCTED[:2]),
    ],
)
def test_a_chat_reads_as_the_drafters_own_template_has_it(target, drafter, messages):
    assert rewritten(prompt(target, messages), target, drafter) == prompt(drafter, messages)


def test_the_targets_opening_of_its_reasoning_reaches_the_drafter_and_not_the_reverse():
    thinking = prompt("sentencepiece", CONVERSATION)
    expected = prompt("smollm", CONVERSATION) + b"<think>"
    assert rewritten(thinking, "sentencepiece", "smollm") == expected
    text = rewritten(prompt("tekken", CONVERSATION), "tekken", "sentencepiece")
    assert text == thinking.removesuffix(b"<think>")


def test_a_drafter_with_no_template_reads_questions_and_answers():
    text = rewritten(prompt("smollm", INSTRUCTED[:2]), "smollm", "gpt2")
    assert text == b"Be brief.\n\nQuestion:\nWhy is the sky blue?\n\nAnswer:\n"


def test_a_text_that_is_no_chat_gets_only_the_drafters_first_token():
    assert rewritten(b"Once upon", "smollm", "tekken") == b"<s>Once upon"
    assert rewritten(b"<s>Once upon", "tekken", "granite") == b"Once upon"
