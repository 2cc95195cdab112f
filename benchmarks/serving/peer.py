"""The peer: FastAPI on uvicorn, around ONNX Runtime.

Usage: python -m benchmarks.serving.peer FOLDER plain|async PORT

FastAPI runs a plain handler on its threads, and an async one on its event loop.
"""

import sys
from pathlib import Path

import numpy as np
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel

from benchmarks.engines.onnxruntime import load
from benchmarks.workloads import INPUTS_FILE


class Floats(BaseModel):
    instances: list[list[float]]


class Integers(BaseModel):
    instances: list[list[int]]


class Answer(BaseModel):
    predictions: list[list[float]]


def main(folder: str, handler: str, port: str) -> None:
    app, call = FastAPI(), load(Path(folder))
    dtype = next(iter(np.load(Path(folder) / INPUTS_FILE).values())).dtype

    def predict(query: Floats | Integers) -> Answer:
        return Answer(predictions=call(np.array(query.instances, dtype)).tolist())

    async def predict_on_the_loop(query: Floats | Integers) -> Answer:
        return predict(query)

    chosen = predict_on_the_loop if handler == "async" else predict
    chosen.__annotations__["query"] = Floats if dtype.kind == "f" else Integers
    app.post("/v1/models/default:predict")(chosen)
    uvicorn.run(app, host="127.0.0.1", port=int(port), log_level="error", access_log=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
