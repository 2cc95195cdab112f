"""Connectionist temporal classification: decoding logits of shape [time, batch, classes]."""

import heapq
import itertools
import math
from typing import Any, TypeVar

import numpy as np

from devices.dtypes import FLOAT64, FLOATS, INT64
from devices.errors import Code, Error, invalid
from devices.kernels import Many, T, Tensor, kernel
from devices.kernels.numerics import widened
from devices.kernels.operands import check_indices, check_rank, check_shape
from devices.kernels.texts import sparse_layout
from devices.shapes import checked_shape

top_paths = TypeVar("top_paths")

_DECODED = "decoded_indices decoded_values decoded_shape log_probability"
_NEVER = -math.inf  # The logarithm of a probability of zero.


@kernel("CTCGreedyDecoder", outputs=_DECODED, T=FLOATS)
def ctc_greedy_decoder(
    inputs: Tensor[T],
    sequence_length: Tensor[np.int32],
    /,
    *,
    merge_repeated: bool = False,
    blank_index: int = -1,
) -> tuple[Tensor[np.int64], Tensor[np.int64], Tensor[np.int64], Tensor[T]]:
    _check_logits(inputs, sequence_length)
    steps, batch, classes = inputs.shape
    if not -classes <= blank_index < classes:
        raise invalid(f"Cannot decode the shape {list(inputs.shape)} with blank {blank_index}.")
    labels, is_within = inputs.argmax(2).T, np.arange(steps) < sequence_length[:, None]
    emits = is_within & (labels != blank_index % classes)
    if merge_repeated:
        emits[:, 1:] &= labels[:, 1:] != labels[:, :-1]
    counts = emits.cumsum(1)
    indices = np.stack([emits.nonzero()[0], counts[emits] - 1], 1, dtype=INT64)
    cost = -widened(inputs.max(2).T).sum(1, where=is_within, keepdims=True)
    shape = np.array([batch, counts.max()], INT64)
    return indices, labels[emits].astype(INT64), shape, cost.astype(inputs.dtype)


@kernel("CTCBeamSearchDecoder", outputs=_DECODED, T=FLOATS)
def ctc_beam_search_decoder(
    inputs: Tensor[T],
    sequence_length: Tensor[np.int32],
    /,
    *,
    beam_width: int,
    top_paths: int,
    merge_repeated: bool = True,
) -> tuple[
    Many[top_paths, np.int64], Many[top_paths, np.int64], Many[top_paths, np.int64], Tensor[T]
]:
    _check_logits(inputs, sequence_length)
    if not 0 < top_paths <= beam_width:
        raise invalid(f"A beam of width {beam_width} cannot give {top_paths} paths.")
    best = []
    for row, length in enumerate(sequence_length.clip(0)):
        beam = [_Prefix(None, -1, ends_in_blank=0.0, total=0.0)]
        for scores in _log_softmax(inputs[:length, row]):
            beam = _advance(beam, scores, beam_width)
        if len(beam) < top_paths:
            raise invalid(f"Row {row} has only {len(beam)} paths, and not {top_paths}.")
        best.append(beam[:top_paths])
    parts = []
    for prefixes in zip(*best, strict=True):
        paths = [prefix.labels(merge_repeated) for prefix in prefixes]
        indices, shape = sparse_layout(np.array([*map(len, paths)], INT64))
        parts.append((indices, np.array([*itertools.chain(*paths)], INT64), shape))
    all_indices, values, shapes = zip(*parts, strict=True)
    totals = np.array([[prefix.total for prefix in row] for row in best], inputs.dtype)
    return all_indices, values, shapes, totals


class _Prefix:
    """A sequence of labels, with the log probabilities of the alignments that spell it so far."""

    __slots__ = ("before", "children", "ends_in_blank", "ends_in_label", "label", "parent", "total")

    def __init__(
        self,
        parent: "_Prefix | None",
        label: int,
        ends_in_blank: float = _NEVER,
        total: float = _NEVER,
    ) -> None:
        self.parent, self.label = parent, label
        self.children: dict[int, _Prefix] = {}  # Those that have ever been in the beam.
        self.ends_in_blank, self.ends_in_label = ends_in_blank, _NEVER
        self.total = total  # It is _NEVER while the prefix is not in the beam.
        self.before = (_NEVER, _NEVER)  # A step ago: the total, and the part that ends in a blank.

    def ready_for(self, label: int) -> float:
        """What a step ago could go on to add this label. A repeat needs a blank between."""
        return self.before[label == self.label]

    def labels(self, merge_repeated: bool) -> list[int]:
        labels, prefix = [], self
        while prefix.parent:
            labels.append(prefix.label)
            prefix = prefix.parent
        labels.reverse()
        return [label for label, _ in itertools.groupby(labels)] if merge_repeated else labels


def _advance(beam: list[_Prefix], scores: Any, width: int) -> list[_Prefix]:
    """The beam after one more step, best first.

    Prefixes are extended in TensorFlow's order, which decides what a full beam loses.
    """
    *of_label, of_blank = scores.tolist()
    ranked = scores[:-1].argsort()[::-1].tolist()
    in_beam: dict[_Prefix, list[int]] = {}  # The labels of each prefix's children.
    for prefix in beam:
        prefix.before = prefix.total, prefix.ends_in_blank
    for prefix in beam:
        if parent := prefix.parent:
            if parent.total > _NEVER:
                in_beam.setdefault(parent, []).append(prefix.label)
                prefix.ends_in_label = _log_add(
                    prefix.ends_in_label, parent.ready_for(prefix.label)
                )
            prefix.ends_in_label += of_label[prefix.label]
        prefix.ends_in_blank = prefix.before[0] + of_blank
        prefix.total = _log_add(prefix.ends_in_blank, prefix.ends_in_label)

    arrivals = itertools.count(step=-1)  # Of equals, the last to arrive is the first to go.
    heap = [(prefix.total, next(arrivals), prefix) for prefix in beam]
    heapq.heapify(heap)

    def to_beat() -> float:
        return heap[0][0] if len(heap) == width else _NEVER

    for prefix in beam:
        if not (margin := prefix.before[0] - to_beat()) > 0:
            continue
        hopeful = {*in_beam.get(prefix, ())}
        for label in ranked[: width + 1]:  # No others could stay in the beam.
            if not of_label[label] > -margin:
                break
            hopeful.add(label)
        for label in sorted(hopeful):
            child = prefix.children.get(label) or _Prefix(prefix, label)
            if child.total > _NEVER:
                continue
            if not (total := prefix.ready_for(label) + of_label[label]) > to_beat():
                child.before = _NEVER, _NEVER  # If it has just been dropped, it is not extended.
                continue
            child.total, child.ends_in_label, child.ends_in_blank = total, total, _NEVER
            prefix.children[label] = child
            heapq.heappush(heap, (total, next(arrivals), child))
            if len(heap) > width:
                dropped = heapq.heappop(heap)[-1]
                dropped.total = dropped.ends_in_label = dropped.ends_in_blank = _NEVER
    return [prefix for *_, prefix in sorted(heap, reverse=True)]


@kernel("CTCLoss", outputs="loss gradient", shaped_by="", T=FLOATS)
def ctc_loss(
    inputs: Tensor[T],
    labels_indices: Tensor[np.int64],
    labels_values: Tensor[np.int32],
    sequence_length: Tensor[np.int32],
    /,
    *,
    preprocess_collapse_repeated: bool = False,
    ctc_merge_repeated: bool = True,
    ignore_longer_outputs_than_inputs: bool = False,
) -> tuple[Tensor[T], Tensor[T]]:
    _check_logits(inputs, sequence_length)
    _, batch, classes = inputs.shape
    check_rank(labels_values, 1, "labels_values")
    check_shape(labels_indices, (len(labels_values), 2), "labels_indices")
    check_indices(rows := labels_indices[:, 0], batch, "labels_indices")
    check_indices(sequence_length, len(inputs) + 1, "sequence_length")
    if (rows[1:] < rows[:-1]).any():
        raise invalid("Input 'labels_indices' must be in order of rows.")
    loss, gradient = np.zeros(batch, inputs.dtype), np.zeros_like(inputs)
    for row, labels in enumerate(np.split(labels_values, rows.searchsorted(range(1, batch)))):
        if preprocess_collapse_repeated:
            labels = labels[np.diff(labels, prepend=-1) != 0]
        # Blanks may pad the labels at their end.
        labels = labels[: np.count_nonzero(labels < classes - 1)]
        check_indices(labels, classes - 1, "labels")
        length = sequence_length[row]
        if len(labels) > length > 0 and not ignore_longer_outputs_than_inputs:
            raise invalid(f"Row {row} has {len(labels)} labels, but only {length} time steps.")
        if length >= max(len(labels), 1):
            scores = _log_softmax(inputs[:length, row])
            loss[row], gradient[:length, row] = _loss(scores, labels, ctc_merge_repeated)
    return loss, gradient


def _loss(scores: Any, labels: Any, merges: bool) -> tuple[Any, Any]:
    """One row's loss and its gradient, by the forward-backward algorithm."""
    blank = scores.shape[1] - 1
    states = np.full(2 * len(labels) + 1, blank)
    states[1::2] = labels
    checked_shape((len(scores), len(states)), FLOAT64)
    emitted = scores[:, states]
    forward = _arrivals(emitted, states, merges) + emitted
    backward = _arrivals(emitted[::-1, ::-1], states[::-1], merges)[::-1, ::-1]
    total, gradient = np.logaddexp.reduce(forward[-1, -2:]), np.exp(scores)
    if total > _NEVER:
        np.subtract.at(gradient.T, states, np.exp(forward + backward - total).T)
    return -total, gradient


def _arrivals(emitted: Any, states: Any, merges: bool) -> Any:
    """The log probability of reaching each state at each time. Blanks alternate with labels."""
    is_blank = np.arange(len(states)) % 2 == 0
    stay = np.where(is_blank | merges, 0, _NEVER)
    skip = np.where(is_blank[2:] | (merges & (states[2:] == states[:-2])), _NEVER, 0)
    reached = np.full(emitted.shape, _NEVER)
    reached[0, :2] = 0
    for before, emission, after in zip(reached, emitted, reached[1:], strict=False):
        left = before + emission
        after[:] = left + stay
        np.logaddexp(after[1:], left[:-1], out=after[1:])
        np.logaddexp(after[2:], left[:-2] + skip, out=after[2:])
    return reached


def _check_logits(inputs: Any, lengths: Any) -> None:
    check_rank(inputs, 3, "inputs")
    check_rank(lengths, 1, "sequence_length")
    steps, batch, _ = inputs.shape
    if not inputs.size:
        raise invalid(f"Cannot decode the shape {list(inputs.shape)}, which is empty.")
    if len(lengths) != batch or lengths.max() > steps:
        raise Error(
            Code.FAILED_PRECONDITION,
            f"Input 'sequence_length' must hold {batch} lengths, of at most {steps}.",
        )


def _log_softmax(logits: Any) -> Any:
    shifted = logits.astype(FLOAT64)
    shifted -= shifted.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def _log_add(a: float, b: float) -> float:
    if a < b:
        a, b = b, a
    return a if b == _NEVER else a + math.log1p(math.exp(b - a))
