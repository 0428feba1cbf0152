"""Adds to OpenAI's responses, whose models in SGLang have a closed set of fields."""

import json
from collections.abc import AsyncIterator, Callable
from typing import Any

from fastapi.encoders import jsonable_encoder
from fastapi.responses import Response, StreamingResponse

Amendment = Callable[[dict[str, Any]], dict[str, Any]]


def amended(response: Any, amend: Amendment, marker: str) -> Any:
    """In a stream, only the chunks that hold `marker` are read. An error stays as it is."""
    if isinstance(response, StreamingResponse):
        response.body_iterator = _amended_chunks(response.body_iterator, amend, marker)
    return response if isinstance(response, Response) else amend(jsonable_encoder(response))


async def _amended_chunks(chunks: Any, amend: Amendment, marker: str) -> AsyncIterator[Any]:
    try:
        async for chunk in chunks:
            text = chunk.decode() if isinstance(chunk, bytes) else chunk
            if text.startswith("data: {") and marker in text:
                message = amend(json.loads(text.removeprefix("data: ")))
                # Compact, as SGLang writes it, for another amendment's marker.
                chunk = f"data: {json.dumps(message, separators=(',', ':'))}\n\n"
            yield chunk
    finally:
        await chunks.aclose()
