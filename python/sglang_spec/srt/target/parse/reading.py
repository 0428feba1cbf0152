"""Reads a draft as text: where it must end, and where it may be cut."""

from typing import Any

from sglang_spec.policy.parse.prefixes import Boundary, boundaries
from sglang_spec.verify.judging import Suffix


class Reader:
    def __init__(self, tokenizer: Any, suffix: Suffix, gap: int) -> None:
        self._tokenizer, self._markers, self._gap = tokenizer, suffix.markers, gap
        self.suffix_length = len(suffix.tokens)
        added = tokenizer.added_tokens_decoder
        self._special = {*tokenizer.all_special_ids, *(i for i in added if added[i].special)}
        self._size = len(tokenizer)
        self._reach = max(len(marker.encode()) for marker in suffix.markers)  # in tokens, at most
        starts = (marker[:end] for marker in suffix.markers for end in range(1, len(marker)))
        self._marker_starts = (*starts, "\ufffd")

    def ending(self, req: Any, before: int, draft: list[int], checked: int) -> int | None:
        """The length of a draft that follows `before` tokens, if it ends after its first `checked`.

        It ends where the request would stop, and before anything that would end its turn early.
        """
        known = len(req.output_ids)  # with some of the draft, if that has passed
        req.output_ids.extend(draft[known - before : checked])
        try:
            for index in range(checked, len(draft)):
                if draft[index] >= self._size:
                    return index
                req.output_ids.append(draft[index])
                req.update_finish_state(1)
                if draft[index] in self._special:
                    stops = getattr(req.finished_reason, "matched", None) == draft[index]
                    return index + stops
                if (start := self._imitation(draft, index + 1)) is not None:
                    return start
                if req.finished():
                    return index + 1
            return None
        finally:
            del req.output_ids[known:]
            req.finished_reason = req.finished_len = None

    def may_be_cut(self, draft: list[int]) -> bool:
        """Whether it ends in the start of a marker, which `ending` would then take back."""
        tail = self._tokenizer.decode(draft[-self._reach :])
        return bool(tail.endswith(self._marker_starts))

    def finishes(self, req: Any, draft: list[int]) -> bool:
        """Whether the request ends with this draft, which may instead have been cut short."""
        stops = bool(draft) and draft[-1] in self._special
        return stops or len(req.output_ids) + len(draft) >= req.sampling_params.max_new_tokens

    def _imitation(self, draft: list[int], end: int) -> int | None:
        """Where a marker begins that ordinary tokens spell out, up to `end`."""

        def spelled(start: int) -> bool:
            text = self._tokenizer.decode(draft[start:end])
            return any(marker and marker in text for marker in self._markers)

        earliest = max(0, end - self._reach)
        return next(filter(spelled, range(end - 1, -1, -1))) if spelled(earliest) else None

    def boundaries(self, draft: list[int]) -> list[Boundary]:
        spellings = [self._tokenizer.decode([token]) for token in draft]
        return boundaries(
            spellings, self._gap, ends_turn=bool(draft) and draft[-1] in self._special
        )
