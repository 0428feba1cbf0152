import types

import pytest
from translation import families

from sglang_spec.training.examples import Examples

QUESTION, ANSWER = [{"role": "user", "content": "When?"}], "In 1984, or so."


def examples_for(small, window=1024):
    own = families.tokenizer(small)
    config = types.SimpleNamespace(vocab_size=len(own), max_position_embeddings=window)
    return Examples(families.tokenizer("smollm"), own, config)


def test_another_family_reads_its_own_template_and_tokens():
    theirs, own = families.tokenizer("smollm"), families.tokenizer("granite")
    messages = [{"role": "system", "content": "Be brief."}, *QUESTION]
    options = {"add_generation_prompt": True, "return_dict": False}
    answer = [*theirs.encode(ANSWER), theirs.eos_token_id]
    example = examples_for("granite").make(theirs.apply_chat_template(messages, **options), answer)
    expected = own.encode(ANSWER)
    assert example.tokens.tolist() == own.apply_chat_template(messages, **options) + expected
    assert example.answer_length == len(expected) != len(answer) - 1


def test_a_long_prompt_loses_its_middle_and_a_long_answer_its_end():
    example = examples_for("smollm", 24).make(range(100, 200), range(300, 400))
    assert example.tokens.tolist() == [100, 101, *range(190, 200), *range(300, 312)]
    assert example.answer_length == 12


@pytest.mark.parametrize("small", ["smollm", "granite"])
@pytest.mark.parametrize("answer", [[], [2], [100, 60_000]])
def test_an_answer_that_is_empty_or_of_another_vocabulary_is_no_example(small, answer):
    assert examples_for(small).make([100, 101], answer) is None
