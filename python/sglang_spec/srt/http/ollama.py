"""Ollama's routes, which alone do not answer a bad request with a 400."""

from collections.abc import AsyncIterator, Callable
from typing import Any

from fastapi.responses import JSONResponse, StreamingResponse

Original = Callable[..., Any]


async def report_errors(original: Original, serving: Any, body: Any, request: Any) -> Any:
    try:
        response = await original(serving, body, request)
        if isinstance(response, StreamingResponse):
            chunks: Any = response.body_iterator
            response.body_iterator = _chain(await anext(chunks), chunks)
    except ValueError as error:
        return JSONResponse({"error": str(error)}, status_code=400)
    return response


async def _chain(first: bytes, rest: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    yield first
    async for chunk in rest:
        yield chunk


def rename_seed(original: Original, *args: Any) -> Any:
    params = original(*args)
    return {"sampling_seed" if name == "seed" else name: value for name, value in params.items()}
