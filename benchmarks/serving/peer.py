"""The peer: FastAPI, which runs a plain `def` on its threads, around a TensorFlow function.

Usage: python -m benchmarks.serving.peer FOLDER PORT
"""

import sys
from pathlib import Path

import numpy as np
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel

from benchmarks.engines.tensorflow import load_function


class Query(BaseModel):
    instances: list[list[float]]


class Answer(BaseModel):
    predictions: list[list[float]]


def main(folder: str, port: str) -> None:
    app, call = FastAPI(), load_function(Path(folder))

    @app.post("/v1/models/default:predict")
    def predict(query: Query) -> Answer:
        return Answer(predictions=call(np.array(query.instances, np.float32)).tolist())

    uvicorn.run(app, host="127.0.0.1", port=int(port), log_level="error", access_log=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
