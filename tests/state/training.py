"""A training run with an optimizer's state and dropout. As a script, it resumes one from a save."""

import pickle
import sys
from pathlib import Path

import numpy as np

import scheduler

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)


class Trainer:
    """Its Variables have no names, and several have one shape."""

    def __init__(self):
        self.weights = [scheduler.Variable(np.full(3, n, np.float32)) for n in (0.5, -1)]
        self.momenta = [scheduler.Variable(np.zeros(3, np.float32)) for _ in self.weights]
        self.random = scheduler.random.default_rng(7)

    @property
    def state(self):
        return {"weights": self.weights, "momenta": self.momenta, "draws": self.random.position}

    @scheduler.function
    def predict(self, x):
        return {"y": x * self.weights[0].read() + self.weights[1].read()}

    @scheduler.function
    def step(self, x):
        kept = self.random.random(x.shape) < 0.7
        loss = scheduler.value_and_grad(lambda w: np.mean((x * kept * w[0] + w[1] - x**2) ** 2))
        value, gradients = loss([weight.read() for weight in self.weights])
        for weight, momentum, gradient in zip(self.weights, self.momenta, gradients, strict=True):
            momentum.assign(0.9 * momentum.read() + gradient)
            weight.assign(weight.read() - 0.1 * momentum.read())
        return {"loss": value}

    def losses(self, runtime, steps):
        return [float(runtime.run(self.step, X)["loss"]) for _ in range(steps)]


if __name__ == "__main__":
    from tests.state.training import Trainer  # As pickles name it.

    Trainer()  # Other Variables that the process has made must not matter.
    for path in sys.argv[1:]:
        with scheduler.open_blocking_runtime() as runtime:
            if path.endswith(".pickle"):
                trainer = pickle.loads(Path(path).read_bytes())
            else:
                runtime.restore(path, (trainer := Trainer()).state)
            print(trainer.losses(runtime, 3))
