"""Decoding, the loss and the edit distance, against plain enumeration."""

import itertools
from collections import defaultdict
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels.calling import call
from tests.kernels.damage import seeded
from tests.kernels.samples import ints, refused

LOGITS = np.random.default_rng(0).normal(size=(4, 1, 3))


def chances(logits):
    """The probability of each sequence of labels, summed over all of its alignments."""
    shares = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    totals = defaultdict(float)
    for path in itertools.product(range(3), repeat=len(logits)):
        labels = tuple(label for label, _ in itertools.groupby(path) if label != 2)
        totals[labels] += shares[range(len(path)), path].prod()
    return totals


@pytest.mark.parametrize("length", [3, 4])
def test_a_wide_beam_finds_the_likeliest_sequences(length):
    attrs = {"beam_width": 50, "top_paths": 3, "merge_repeated": False}
    *parts, scores = call("CTCBeamSearchDecoder", LOGITS, ints([length]), **attrs)
    best = sorted(chances(LOGITS[:length, 0]).items(), key=lambda pair: -pair[1])[:3]
    assert [tuple(labels) for labels in parts[3:6]] == [labels for labels, _ in best]
    np.testing.assert_allclose(np.exp(scores[0]), [chance for _, chance in best])


def test_more_paths_than_there_are():
    with refused("has only 3 paths"):
        call("CTCBeamSearchDecoder", LOGITS, ints([1]), beam_width=9, top_paths=4)


def row(labels):
    return np.array([(0, n) for n in range(len(labels))], np.int64).reshape(-1, 2), ints(labels)


@pytest.mark.parametrize("labels", [(0,), (1, 1), (0, 1, 0)])
def test_the_loss_and_its_gradient(labels):
    loss, gradient = call("CTCLoss", LOGITS, *row(labels), ints([4]))
    np.testing.assert_allclose(np.exp(-loss), [chances(LOGITS[:, 0])[labels]])
    change = 1e-6 * LOGITS[::-1]
    moved, _ = call("CTCLoss", LOGITS + change, *row(labels), ints([4]))
    np.testing.assert_allclose(moved - loss, np.vdot(gradient, change), 1e-4)


def test_labels_that_outnumber_the_steps():
    with refused("3 labels, but only 2 time steps"):
        call("CTCLoss", LOGITS, *row((0, 1, 0)), ints([2]))


@cache
def edits(a, b):
    if not a or not b:
        return len(a) + len(b)
    return min(edits(a[1:], b) + 1, edits(a, b[1:]) + 1, edits(a[1:], b[1:]) + (a[0] != b[0]))


@seeded
@given(*[st.lists(st.integers(0, 2), max_size=9).map(tuple)] * 2)
def test_the_edit_distance_is_the_fewest_edits(a, b):
    shape = np.int64([1, 9])
    assert call("EditDistance", *row(a), shape, *row(b), shape, normalize=False) == [edits(a, b)]
