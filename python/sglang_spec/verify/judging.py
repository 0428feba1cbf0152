"""PARSE: the rows of a pass that judges many prefixes at once, and the scores in its logits."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from sglang_spec.config.declare import ConfigError
from sglang_spec.config.parse import Judging
from sglang_spec.policy.parse.prefixes import Piece
from sglang_spec.verify.layout import Layout

_ANSWER, _QUESTION = "ANSWERMARK", "QUESTIONMARK"


@dataclasses.dataclass(frozen=True)
class Suffix:
    """Closes the answer's turn, asks the question, and opens the turn of the verdict."""

    tokens: list[int]
    verdicts: tuple[int, int]  # the first tokens of "right" and of "wrong"
    markers: tuple[str, ...]  # text by which a draft could imitate the change of turn

    @classmethod
    def of(cls, tokenizer: Any, judging: Judging) -> "Suffix":
        closing, opening = _between_turns(tokenizer)
        text = closing + judging.question + opening
        tokens = tokenizer.encode(text, add_special_tokens=False)
        # After a plain colon a word begins with a space; after a template's opening it does not.
        space = "" if tokenizer.chat_template else " "
        right, wrong = (
            tokenizer.encode(space + word, add_special_tokens=False)[0] for word in judging.verdicts
        )
        if right == wrong:
            raise ConfigError("The two --spectre-parse-verdicts must begin with different tokens.")
        specials = [t.content for t in tokenizer.added_tokens_decoder.values() if t.special]
        used = [special for special in specials if special in text]
        return cls(tokens, (right, wrong), (*used, closing.strip(), opening.strip()))


def _between_turns(tokenizer: Any) -> tuple[str, str]:
    """What stands before the question, and after it."""
    if not tokenizer.chat_template:
        return "\n\nReviewer's question: ", "\nReviewer's verdict:"
    turns = [("user", "Hello"), ("assistant", _ANSWER), ("user", _QUESTION)]
    try:
        text = tokenizer.apply_chat_template(
            [{"role": role, "content": content} for role, content in turns],
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=False,  # the verdict must be the very next token
        )
        closing, opening = text.split(_ANSWER)[1].split(_QUESTION)
    except Exception as error:  # a template is a program, and may raise anything
        raise ConfigError(f"PARSE cannot ask its question in this chat template: {error}") from None
    return closing, opening


def layout_of(piece: Piece, suffix: Sequence[int], context: int) -> tuple[Layout, list[int]]:
    """The draft as a chain, with the suffix branching off at each boundary.

    Also returns the rows whose logits `scores_in` needs.
    """
    tokens, parents = list(piece.chain), [0, *range(len(piece.chain) - 1)]
    read = list(range(len(piece.following)))
    for place in piece.asked:
        parents += [place, *range(len(tokens), len(tokens) + len(suffix) - 1)]
        tokens += suffix
        read.append(len(tokens) - 1)
    # The piece before has scored a last segment of one token, but a pass must have some logits.
    return Layout.of([(tokens, parents)], [context]), read or [0]


def scores_in(
    logits: torch.Tensor, piece: Piece, verdicts: tuple[int, int]
) -> tuple[list[float], list[float]]:
    """logits: [rows, vocabulary]. The draft's logprobs, and P(right) / (P(right) + P(wrong))."""
    sizes = [len(piece.following), len(piece.asked)]
    chain, asked = logits[: sum(sizes)].float().split(sizes)
    following = torch.tensor(piece.following, dtype=torch.int64, device=logits.device)
    logprobs = chain.gather(1, following[:, None])[:, 0] - chain.logsumexp(1)
    margins = (asked[:, verdicts[0]] - asked[:, verdicts[1]]).double()
    return logprobs.nan_to_num(-1e4).tolist(), margins.sigmoid().nan_to_num(0).tolist()
