"""What the engines run. A built workload is a SavedModel folder, with inputs and answers in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from random import Random

CPU_DEVICES = 4  # In every engine's runtime.

SIGNATURE, INPUT, OUTPUT = "serving_default", "x", "output_0"
INPUTS_FILE, ANSWERS_FILE = "inputs.npz", "answers.npz"


class Group(Enum):
    MAIN = "main"
    BATCHED = "batched"
    PRETRAINED = "pretrained"
    NARROW = "narrow"  # Their answers are checked by their cosines.
    HELD_OUT = "held-out"  # Never profile or tune on these: they show whether gains are general.


@dataclass(frozen=True)
class Workload:
    name: str
    model: str  # A function of `graphs`, `networks` or `pretrained`.
    shapes: Sequence[tuple[int, ...]]  # Of its requests.
    group: Group = Group.MAIN
    devices: int = 0  # How many its ops ask for.
    is_pretrained: bool = False

    @property
    def varies(self) -> bool:
        return len(set(self.shapes)) > 1


def _fixed(
    name: str, model: str, shape: tuple[int, ...], group: Group = Group.MAIN, devices: int = 0
) -> Workload:
    return Workload(name, model, [shape] * 3, group, devices)


def _pretrained(
    name: str, model: str, shapes: Sequence[tuple[int, ...]], group: Group = Group.PRETRAINED
) -> Workload:
    return Workload(name, model, Random(0).sample(shapes, len(shapes)), group, is_pretrained=True)


def _texts(count: int, shortest: int, longest: int) -> list[tuple[int, ...]]:
    return [(1, shortest + n * (longest - shortest) // (count - 1)) for n in range(count)]


_IMAGES = [(1, 3, 150 + 13 * n, 310 - 11 * n) for n in range(12)]


WORKLOADS = {
    workload.name: workload
    for workload in [
        _fixed("call", "double", (16,)),
        _fixed("chain", "chain", (16,)),
        _fixed("pingpong", "pingpong", (16,), devices=2),
        _fixed("fan", "fan", (16,), devices=4),
        _fixed("loop", "loop", (1, 32)),
        _fixed("elementwise", "elementwise", (4_000_000,)),
        _fixed("mlp", "mlp", (1, 784)),
        _fixed("lstm", "lstm", (1, 100, 64)),
        _fixed("transformer", "transformer", (1, 128, 256)),
        _fixed("mobilenet", "mobilenet", (1, 224, 224, 3)),
        _fixed("resnet", "resnet", (1, 224, 224, 3)),
        _fixed("mlp32", "mlp", (32, 784), Group.BATCHED),
        _fixed("mobilenet32", "mobilenet", (32, 224, 224, 3), Group.BATCHED),
        _fixed("efficientnet", "efficientnet", (1, 224, 224, 3), Group.HELD_OUT),
        _fixed("tagger", "tagger", (1, 64), Group.HELD_OUT),
        _fixed("unet", "unet", (1, 128, 128, 3), Group.HELD_OUT),
        _fixed("efficientnet32", "efficientnet", (32, 224, 224, 3), Group.HELD_OUT),
        _fixed("tagger32", "tagger", (32, 64), Group.HELD_OUT),
        _fixed("unet32", "unet", (32, 128, 128, 3), Group.HELD_OUT),
        *(
            _fixed(f"transformer_{dtype}", f"transformer_{dtype}", (1, 128, 256), Group.NARROW)
            for dtype in ("int8", "float16", "bfloat16")
        ),
        _fixed("unet_float16", "unet_float16", (1, 128, 128, 3), Group.NARROW),
        _pretrained("minilm", "minilm", _texts(48, 5, 128)),
        _pretrained("minilm_short", "minilm", _texts(24, 4, 32)),
        _pretrained("vit", "vit", [(1, 3, 224, 224)] * 2),
        _pretrained("gpt2", "gpt2", _texts(4, 4, 24)),
        _pretrained("distilbert", "distilbert", _texts(16, 6, 96), Group.HELD_OUT),
        # On longer texts, TensorFlow gives one answer with its graph optimizer and another without.
        _pretrained("mpnet", "mpnet", _texts(12, 7, 64), Group.HELD_OUT),
        _pretrained("distilbert32", "distilbert", [(32, 19), (32, 40)], Group.HELD_OUT),
        _pretrained("mpnet32", "mpnet", [(32, 11), (32, 26)], Group.HELD_OUT),
        _pretrained("resnet_sizes", "resnet_sizes", _IMAGES, Group.HELD_OUT),
    ]
}
