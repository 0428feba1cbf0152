import copy

import pytest
from transformers import AutoTokenizer

from sglang_spec.config.declare import ConfigError
from sglang_spec.config.parse import Judging
from sglang_spec.policy.parse.prefixes import Piece
from sglang_spec.verify.judging import Suffix, layout_of
from support.served import SMALL


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMALL)


def with_template(tokenizer, template):
    other = copy.copy(tokenizer)
    other.chat_template = template
    return other


def test_a_suffix_sees_only_its_own_prefix_and_goes_on_from_its_position():
    layout, read = layout_of(Piece(0, [10, 11, 12, 13], [11, 12, 13], [1, 3]), [7, 8], 9)
    seen = [layout.tokens[0, layout.seen[0, row]].tolist() for row in read]
    assert seen[3:] == [[10, 11, 7, 8], [10, 11, 12, 13, 7, 8]]
    assert layout.depths[0, read].tolist() == [0, 1, 2, 3, 5]


def test_the_suffix_follows_the_chat_template(tokenizer):
    judging = Judging(question="Good {0}?")
    own = "<|im_end|>\n<|im_start|>user\nGood {0}?<|im_end|>\n<|im_start|>assistant\n"
    assert tokenizer.decode(Suffix.of(tokenizer, judging).tokens) == own
    template = "{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}[assistant]"
    template += "{% if enable_thinking is not false %}<think>{% endif %}"
    other = Suffix.of(with_template(tokenizer, template), judging)
    assert tokenizer.decode(other.tokens) == "\n[user] Good {0}?\n[assistant]"
    assert "[user]" in other.markers
    bare = Suffix.of(with_template(tokenizer, None), judging)
    assert [tokenizer.decode([token]) for token in bare.verdicts] == [" Yes", " No"]


def test_what_cannot_be_asked_is_refused(tokenizer):
    with pytest.raises(ConfigError, match="different tokens"):
        Suffix.of(tokenizer, Judging(verdicts=("It is", "It is not")))
    with pytest.raises(ConfigError, match="chat template"):
        Suffix.of(with_template(tokenizer, "{{ messages[-1].content }}"), Judging())
