"""OpenAI's chat completions, streamed or whole, from one pipeline that all requests share.

pip install fastapi uvicorn, and run this file. It listens on 127.0.0.1:8000, and has no
authentication. Any OpenAI client reaches it with base_url="http://127.0.0.1:8000/v1".
"""

import asyncio
import json
import threading
import time
import uuid
from concurrent.futures import CancelledError

import uvicorn
from fastapi import FastAPI
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, ConfigDict

import nnkit as nk


class Completion(BaseModel):
    model_config = ConfigDict(extra="forbid")  # an option that is not followed is refused

    model: str
    messages: list[dict[str, str]]
    stream: bool = False
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None


def make_app(chat):
    app = FastAPI()

    async def generate(body):
        """Each piece of the answer's text, then the answer. A client that leaves frees its slot."""
        loop, pieces, has_left = asyncio.get_running_loop(), asyncio.Queue(), threading.Event()

        def stream(piece):
            if has_left.is_set():
                raise CancelledError
            loop.call_soon_threadsafe(pieces.put_nowait, piece)

        options = {
            "max_new_tokens": body.max_completion_tokens or body.max_tokens,
            "temperature": body.temperature,
            "top_p": body.top_p,
            "key": body.seed,
            "stop_strings": body.stop,
        }
        options = {name: value for name, value in options.items() if value is not None}
        options |= {"stream": stream, "details": True, "return_full_text": False}
        call = asyncio.ensure_future(run_in_threadpool(chat, body.messages, **options))
        call.add_done_callback(lambda done: pieces.put_nowait(done.exception()))
        try:
            while isinstance(piece := await pieces.get(), str):
                yield piece
            yield call.result()[0]
        finally:
            has_left.set()

    @app.post("/v1/chat/completions")
    async def complete(body: Completion):
        head = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": body.model,
        }
        parts = generate(body)
        first = await anext(parts)  # so that a bad request fails before the response has begun
        if not body.stream:
            answer = [first, *[part async for part in parts]][-1]
            message = {"role": "assistant", "content": answer["generated_text"]}
            choice = {"index": 0, "message": message, "finish_reason": answer["finish_reason"]}
            usage = answer["usage"]
            usage["total_tokens"] = usage["prompt_tokens"] + usage["completion_tokens"]
            usage["prompt_tokens_details"] = {"cached_tokens": usage.pop("cached_tokens")}
            return head | {"object": "chat.completion", "choices": [choice], "usage": usage}

        def event(delta, finish_reason=None):
            choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
            chunk = head | {"object": "chat.completion.chunk", "choices": [choice]}
            return f"data: {json.dumps(chunk)}\n\n"

        async def events(part):
            yield event({"role": "assistant"})
            try:
                while isinstance(part, str):
                    yield event({"content": part})
                    part = await anext(parts)
                yield event({}, part["finish_reason"])
            except nk.NNKitError as error:
                yield f"data: {json.dumps({'error': {'message': str(error)}})}\n\n"
            finally:
                await parts.aclose()
            yield "data: [DONE]\n\n"

        return StreamingResponse(events(first), media_type="text/event-stream")

    @app.exception_handler(nk.NNKitError)
    @app.exception_handler(RequestValidationError)
    def refuse(request, error):
        cause = error if isinstance(error, nk.NNKitError) else error.errors()
        return JSONResponse({"error": {"message": str(cause)}}, 400)

    return app


if __name__ == "__main__":
    chat = nk.models.pipeline("HuggingFaceTB/SmolLM2-135M-Instruct", slots=8)
    chat.warm_up(max_length=2048)
    uvicorn.run(make_app(chat), host="127.0.0.1", port=8000)
