"""Models that take strings, and texts for them which never repeat."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from sweep.writing import WORDS

TOKENIZERS = """case_fold normalize whitespace regex_split scripts bert bert_inputs fast_wordpiece
    fast_bert sentencepiece fast_sentencepiece keras_wordpiece keras_sentencepiece keras_byte_pair
    """.split()
MINILM = "minilm"

WORDS_FILE, EMBEDDINGS_FILE = "words.txt", "embeddings.npy"

# By the number of texts in a call, how many calls a turn times.
CALLS = {1: 200, 1000: 3}


def batches(folder: Path, size: int) -> Iterator[Any]:
    """Batches of texts of 5 to 40 words, which are the same in every process.

    Words are English, and drawn by Zipf's law. One in 25 is made up, so that no engine has seen it.
    One text in five also has words in other scripts.
    """
    english = np.array((folder / WORDS_FILE).read_bytes().split(), object)
    odds = np.cumsum(1 / np.arange(3, len(english) + 3))
    foreign, rng = np.array(WORDS, object), np.random.default_rng(size)

    def text() -> bytes:
        length = rng.integers(5, 41)
        words = english[odds.searchsorted(rng.uniform(0, odds[-1], length))]
        for place in (rng.random(length) < 1 / 25).nonzero()[0]:
            words[place] = b"".join(word[:4] for word in english[rng.integers(len(odds), size=2)])
        words[rng.random(length) < 0.08] += b","
        if rng.random() < 0.2:
            words[rng.integers(length, size=3)] = foreign[rng.integers(len(foreign), size=3)]
        return b" ".join(words).capitalize() + b"."

    return (np.array([text() for _ in range(size)], object) for _ in count())
