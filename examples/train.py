"""Train a network on handwritten digits, in plain NumPy, with each layer on a device of its own.

Usage: python examples/train.py [--resume FOLDER] [--save FOLDER] [--epochs N]
(digits/README.md credits the data.)
"""

import argparse
from pathlib import Path

import numpy as np
import trio

import scheduler

DATA = Path(__file__).parent / "digits" / "digits.csv.gz"
HELD_OUT = 360
EPOCHS = 30
BATCHES = 40
LEARNING_RATE = 0.3

random = np.random.default_rng(0)
initial = {
    "hidden_weights": random.normal(0, 0.2, (64, 32)),
    "hidden_bias": np.zeros(32),
    "output_weights": random.normal(0, 0.2, (32, 10)),
    "output_bias": np.zeros(10),
}
variables = {name: scheduler.Variable(x.astype(np.float32), name) for name, x in initial.items()}
epochs_done = scheduler.Variable(0, "epochs_done")


def read_parameters():
    """A variable lives on the device that first uses it, so each is read beside its layer."""
    parameters = {}
    for name, variable in variables.items():
        with scheduler.device("CPU:0" if name.startswith("hidden") else "CPU:1"):
            parameters[name] = variable.read()
    return parameters


def log_probabilities(parameters, images):
    with scheduler.device("CPU:0"):
        pixels = images.reshape(-1, 64) / 16
        hidden = np.maximum(pixels @ parameters["hidden_weights"] + parameters["hidden_bias"], 0)
    with scheduler.device("CPU:1"):
        logits = hidden @ parameters["output_weights"] + parameters["output_bias"]
        logits -= logits.max(axis=1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def loss(parameters, images, labels):
    """Give the loss, and beside it the accuracy, which takes no part in the gradient."""
    scores = log_probabilities(parameters, images)
    of_labels = np.take_along_axis(scores, labels[:, None], axis=1)
    return -of_labels.mean(), np.mean(scores.argmax(axis=1) == labels)


@scheduler.function
def train_step(images, labels):
    parameters = read_parameters()
    with_gradients = scheduler.value_and_grad(loss, has_aux=True)
    (value, accuracy), gradients = with_gradients(parameters, images, labels)
    for name, variable in variables.items():
        variable.assign(parameters[name] - LEARNING_RATE * gradients[name])
    return {"loss": value, "accuracy": accuracy}


@scheduler.function
def classify(images):
    scores = log_probabilities(read_parameters(), images)
    return {"digit": scores.argmax(axis=1), "confidence": np.exp(scores.max(axis=1))}


async def main(resume: Path | None, save: Path | None, epochs: int) -> None:
    rows = random.permutation(np.loadtxt(DATA, np.int64, delimiter=","))
    images, labels = rows[:, :64].reshape(-1, 8, 8).astype(np.float32), rows[:, 64]
    held_out, training = np.split(np.arange(len(rows)), [HELD_OUT])

    async with scheduler.open_runtime(["CPU:0", "CPU:1"]) as runtime:
        if resume:
            await runtime.restore(resume, [variables, epochs_done])

        for epoch in range(await runtime.read(epochs_done), epochs):
            order = np.random.default_rng(epoch).permutation(training)  # The same after a resume.
            for batch in np.array_split(order, BATCHES):
                last = await runtime.run(train_step, images[batch], labels[batch])
            await runtime.assign(epochs_done, epoch + 1)
            if (epoch + 1) % 10 == 0:
                print(f"Epoch {epoch + 1}: loss {last['loss']:.3f}, {last['accuracy']:.0%} right.")

        answers = await runtime.run(classify, images[held_out])
        right = answers["digit"] == labels[held_out]
        print(f"Right on {right.sum()} of {HELD_OUT} held-out images ({right.mean():.1%}).")

        if save:  # A size of None lets the saved model take any number of images.
            some_images = scheduler.Spec("float32", (None, 8, 8))
            contents = {
                "serving_default": (classify, some_images),
                "train": (train_step, some_images, scheduler.Spec("int64", (None,))),
                "epochs_done": epochs_done,
            }
            await runtime.save(contents, save)
            print(f"Saved to {save}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a digit classifier on two devices.")
    parser.add_argument("--resume", type=Path, metavar="FOLDER", help="go on from this save")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="write a SavedModel here")
    parser.add_argument("--epochs", type=int, default=EPOCHS, help="stop after this many in all")
    options = parser.parse_args()
    trio.run(main, options.resume, options.save, options.epochs)
