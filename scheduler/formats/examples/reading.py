"""One serialized Example as Python values, for a reader that doesn't know its features."""

from typing import Any

from scheduler.formats import messages
from scheduler.formats.examples.columns import by_key, parse


def read_example(serialized: bytes) -> dict[str, list[Any]]:
    features = {}
    for key, data in by_key(parse(messages.ExampleOutline, serialized, "Example").features).items():
        feature = parse(messages.Feature, data, "Feature")
        if kind := feature.WhichOneof("kind"):
            features[key.decode(errors="replace")] = getattr(feature, kind).value[:]
    return features
