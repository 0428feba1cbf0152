"""Picks the token after each row of a step exactly as plain decoding would, with no read."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput

from sglang_spec.policy.target.round import Block
from sglang_spec.srt.releases import current as release
from sglang_spec.srt.target import grammars
from sglang_spec.srt.target.runner import Loaded
from sglang_spec.srt.target.stops import stop_tokens
from sglang_spec.verify import accept, penalties
from sglang_spec.verify.device import is_asynchronous, upload

_BY_REQUEST = ("temperatures", "top_ks", "top_ps", "min_ps", release.SEEDS)


def has_penalties(req: Any) -> bool:
    p = req.sampling_params
    held_back = len(req.output_ids) < p.min_new_tokens
    return bool(p.frequency_penalty or p.presence_penalty or p.repetition_penalty != 1 or held_back)


class VerifySampler:
    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._penalizer = penalties.Penalizer(summed=release.SUMS_FREQUENCY_PENALTY)

    def sample(
        self, batch: Any, loaded: Loaded, logits: torch.Tensor, unseen: Block
    ) -> accept.Accepted:
        """logits: [rows, vocabulary], which end up as the sampler saw them.

        `unseen` has each request's latest tokens, which are not in its `output_ids` yet.
        """
        layout = loaded.layout
        self._adjust(batch, loaded, logits, unseen)
        if is_asynchronous(logits.device) or release.is_all_greedy(batch.sampling_info):
            picks = self._draw(batch, loaded, logits, slice(None))
        else:  # drawing for every row would cost a CPU more than looking which are reached
            picks, reached = torch.zeros(len(logits), dtype=torch.int64), loaded.rows[:, 0]
            while len(reached):
                picks[reached] = self._draw(batch, loaded, logits, reached).long()
                reached = accept.follow(layout, loaded.rows, reached, picks.numpy())
        if len(picks) == len(layout.counts):
            return accept.plain(picks.long())
        return accept.accept(layout, loaded.rows, picks.long())

    def _adjust(self, batch: Any, loaded: Loaded, logits: torch.Tensor, unseen: Block) -> None:
        """In SGLang's order."""
        info, layout = batch.sampling_info, loaded.layout
        if release.may_have_penalties(info):
            penalised = [
                _penalties(req, place, unseen)
                for place, req in enumerate(batch.reqs)
                if has_penalties(req)
            ]
            self._penalizer.apply(logits, layout, loaded.rows, penalised)
        else:
            self._penalizer.clear()
        if batch.has_grammar:
            grammars.apply(logits, batch.reqs, layout, loaded.rows)
        if info.logit_bias is not None:
            logits += release.logit_bias(info, logits)[loaded.owners]
        if release.has_logit_processor(info):  # those requests have no drafts
            (firsts,) = upload((loaded.rows[:, 0],), logits.device)
            own = logits[firsts]
            with _caught_up(batch.reqs, unseen):
                release.apply_custom_logit_processor(own, info)
            logits[firsts] = own

    def _draw(self, batch: Any, loaded: Loaded, logits: torch.Tensor, rows: Any) -> torch.Tensor:
        info, logits, changes = batch.sampling_info, logits[rows], {}
        if not release.is_all_greedy(info):
            changes = {name: getattr(info, name)[loaded.owners[rows]] for name in _BY_REQUEST}
            # The sampler overwrites logits with probabilities, and logprobs are yet to be read.
            logits = logits.clone() if batch.return_logprob else logits
        info = release.for_sampler(info, logits, changes)
        output = LogitsProcessorOutput(next_token_logits=logits)
        tokens: torch.Tensor = self._runner.sampler(
            output, info, False, [], [], loaded.positions[rows]
        )
        return tokens


def _penalties(req: Any, place: int, unseen: Block) -> penalties.Penalties:
    p, latest = req.sampling_params, unseen.tokens[place, : unseen.counts[place]]
    amounts = p.frequency_penalty, p.presence_penalty, p.repetition_penalty, p.min_new_tokens
    stops = [token for token in stop_tokens(req) if 0 <= token < req.vocab_size]
    key = req, req.retraction_count  # a retraction discards the tokens in flight
    return penalties.Penalties(place, key, req.output_ids, latest, *amounts, stops)


@contextlib.contextmanager
def _caught_up(reqs: list[Any], unseen: Block) -> Iterator[None]:
    """A logit processor may read its request's output."""
    lengths = [len(req.output_ids) for req in reqs]
    for req, tokens, count in zip(reqs, *unseen, strict=True):
        req.output_ids.extend(tokens[:count].tolist())
    try:
        yield
    finally:
        for req, length in zip(reqs, lengths, strict=True):
            del req.output_ids[length:]
