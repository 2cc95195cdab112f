"""Stream generated text through FastAPI to 50 clients, ten of whom leave early.

It needs `pip install fastapi uvicorn httpx`. Run this file to see the clients too, or serve it
alone with `uvicorn generate:app`.
"""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import httpx
import numpy as np
import uvicorn
from fastapi import FastAPI
from fastapi.responses import StreamingResponse

import scheduler

TEXT = "a device is a queue, a run is a nursery, and every send meets its recv in a rendezvous. "
LETTERS = sorted(set(TEXT))
WIDTH = 256

# The model is a random recurrent network, whose last layer is fitted so that it recites the text.
random = np.random.default_rng(0)
embedding = random.standard_normal((len(LETTERS), WIDTH), np.float32)
recurrence = random.standard_normal((WIDTH, WIDTH), np.float32) * np.float32(0.8 / WIDTH**0.5)


def encode(text: str) -> Any:
    return np.array([LETTERS.index(letter) for letter in text if letter in LETTERS], np.int64)


def advance(state: Any, token: Any) -> Any:
    return np.tanh(state @ recurrence + embedding[token])


def fit() -> Any:
    states = [np.zeros(WIDTH, np.float32)]
    for token in encode(3 * TEXT):
        states.append(advance(states[-1], token))
    wanted = np.eye(len(LETTERS), dtype=np.float32)[encode(2 * TEXT)]
    return np.linalg.lstsq(np.array(states[len(TEXT) : -1]), wanted, rcond=1e-4)[0]


readout = fit()
for weights in (embedding, recurrence, readout):
    weights.flags.writeable = False


@scheduler.function
def generate(prompt: Any, length: Any) -> None:
    """The state stays in these loops. Only the tokens leave the run."""

    def read(carried: Any) -> Any:
        position, state = carried
        return position + 1, advance(state, prompt[position])

    def write(carried: Any) -> Any:
        count, state = carried
        token = np.argmax(state @ readout)
        scheduler.send(token)
        return count + 1, advance(state, token)

    start = 0, np.zeros(WIDTH, np.float32)
    _, state = scheduler.while_loop(lambda carried: carried[0] < prompt.shape[0], read, start)
    scheduler.while_loop(lambda carried: carried[0] < length, write, (0, state))


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with scheduler.open_runtime() as app.state.runtime:
        any_prompt, any_length = scheduler.Spec("int64", (None,)), scheduler.Spec("int64", ())
        app.state.generate = await app.state.runtime.instantiate(generate, any_prompt, any_length)
        yield


app = FastAPI(lifespan=lifespan)


@app.get("/generate")
async def answer(prompt: str, length: int = 100) -> StreamingResponse:
    async def letters() -> AsyncIterator[str]:
        # When the client goes away, this block is left, which cancels the run.
        async with app.state.generate.stream(encode(prompt), length) as stream:
            async for token in stream:
                yield LETTERS[token]

    return StreamingResponse(letters(), media_type="text/plain")


async def visit(client: httpx.AsyncClient, number: int) -> str:
    """Each client has a prompt of its own. Every fifth asks for an endless answer, and leaves."""
    leaves, text = number % 5 == 0, ""
    query: dict[str, Any] = {"prompt": TEXT[: 20 + number], "length": 10**12 if leaves else 60}
    async with client.stream("GET", "/generate", params=query) as response:
        async for piece in response.aiter_text():
            text += piece
            if leaves and len(text) >= 10:
                return text[:10]
    return text


async def main() -> None:
    listener = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    address = f"http://127.0.0.1:{listener.getsockname()[1]}"
    async with asyncio.timeout(120), asyncio.TaskGroup() as tasks:
        tasks.create_task(server.serve([listener]))
        async with httpx.AsyncClient(base_url=address, timeout=60, trust_env=False) as client:
            texts = await asyncio.gather(*(visit(client, number) for number in range(50)))
        for number, text in enumerate(texts):
            print(f"{number:2} {TEXT[number : 20 + number]}|{text}")
        while app.state.runtime.statistics().runs:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        print("No run is left.")
        server.should_exit = True


if __name__ == "__main__":
    asyncio.run(main())
