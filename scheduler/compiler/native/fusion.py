"""Merge nests, so that values pass from one to the next in registers, and drop what is unread."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Set
from functools import partial

from attrs import evolve

from scheduler.compiler.native.codegen.operations import cost_of
from scheduler.compiler.native.steps import (
    Block,
    Check,
    Choice,
    Nest,
    Step,
    Store,
    walk,
    with_views,
)
from scheduler.compiler.native.views import Buffer, Sizes, View
from scheduler.graph.traversal import closure

# A longer formula would gain little, and LLVM takes more than linear time over it.
MAX_COST = 180
MAX_LOADS = 10
LOOK_BACK = 24


def optimize(block: Block, results: Iterable[Buffer]) -> Block:
    kept = frozenset(results)
    return _prune(_fuse(_prune(block, kept)), kept)


def _fuse(block: Block) -> Block:
    steps: list[Step] = []
    for step in _rotated(block):
        if isinstance(step, Nest):
            _place(step, steps)
        else:
            steps.append(step.map(_fuse) if isinstance(step, Choice) else step)
    return steps


def _rotated(block: Block) -> Iterator[Step]:
    """A loop's simple test goes before it and at the end of its body, to merge with its counter."""
    for step in block:
        if isinstance(step, Choice) and step.repeats and all(type(s) is Nest for s in step.test):
            yield from step.test
            yield Choice((), step.flag, [*step.if_true, *step.test], repeats=True)
        else:
            yield step


def _place(nest: Nest, steps: list[Step]) -> None:
    """Append a nest, merged with each producer that can come down to it or that it can go up to."""
    for index in reversed(range(max(len(steps) - LOOK_BACK, 0), len(steps))):
        earlier, between = steps[index], steps[index + 1 :]
        if isinstance(earlier, Choice):
            break
        if not isinstance(earlier, Nest) or earlier.writes.isdisjoint(nest.reads):
            continue
        comes_down = _commutes(earlier, between)
        if (comes_down or _commutes(nest, between)) and (merged := _merge(earlier, nest)):
            if not comes_down:
                steps[index] = merged
                return
            del steps[index]
            nest = merged
    steps.append(nest)


def _commutes(step: Step, others: Iterable[Step]) -> bool:
    return all(
        step.writes.isdisjoint(other.reads)
        and other.writes.isdisjoint(step.reads)
        and step.writes.isdisjoint(other.writes)
        for other in others
    )


def _merge(first: Nest, second: Nest) -> Nest | None:
    if second.head or math.prod(first.shape) != math.prod(second.shape):
        return None
    if first.head and (second.folds or not all(map(_suits_tiles, _views(second, first.shape)))):
        return None
    if reshaped := _reshape(second, first.shape):
        second = reshaped
    elif reshaped := _reshape(first, second.shape):
        first = reshaped
    else:
        return None
    if not _is_elementwise_between(first, second):
        return None

    stored = {store.view: store.term for store in first.stores}
    terms = {term: index for index, term in enumerate(first.terms)}
    moved: list[int] = []
    for term in second.terms:
        if term.view in stored:
            moved.append(stored[term.view])
        else:
            renumbered = term._replace(arguments=tuple(moved[a] for a in term.arguments))
            moved.append(terms.setdefault(renumbered, len(terms)))
    if cost_of(terms) > MAX_COST or sum(term.view is not None for term in terms) > MAX_LOADS:
        return None
    stores = (*first.stores, *(store._replace(term=moved[store.term]) for store in second.stores))
    return Nest(first.shape, tuple(terms), stores, first.head)


def _views(nest: Nest, shape: Sizes) -> list[View | None]:
    return [view.reshape(shape) for view in (*nest.loads(), *nest.targets())]


def _suits_tiles(view: View | None) -> bool:
    return view is not None and view.strides[-1] in (0, 1)


def _is_elementwise_between(first: Nest, second: Nest) -> bool:
    """Whether each element that one writes is touched by the other only at the same index."""
    if not first.writes.isdisjoint(second.writes):
        return False
    if any(view.buffer.root in second.writes for view in first.head_loads()):
        return False
    for writer, reader in (first, second), (second, first):
        written = {store.view for store in writer.stores if not store.fold}
        if any(v.buffer.root in writer.writes and v not in written for v in reader.loads()):
            return False
    return True


def _reshape(nest: Nest, shape: Sizes) -> Nest | None:
    if shape == nest.shape:
        return nest
    if nest.head or (nest.folds and shape[-1:] != nest.shape[-1:]):
        return None
    views = dict(zip((*nest.loads(), *nest.targets()), _views(nest, shape), strict=True))
    if None in views.values():
        return None
    return with_views(nest, shape, lambda view: views[view] or view)


def _prune(block: Block, results: Set[Buffer]) -> Block:
    """Keep what a result, a check or a choice depends on."""
    needs: dict[Buffer, list[Buffer]] = defaultdict(list)
    roots = list(results)
    for step in walk(block):
        if isinstance(step, Check | Choice):
            roots += step.reads
        else:
            for buffer in step.writes:
                needs[buffer] += step.reads
    return _kept(closure(roots, needs.__getitem__), block)


def _kept(live: Set[Buffer], steps: Block) -> Block:
    kept: list[Step] = []
    for step in steps:
        if isinstance(step, Choice):
            kept.append(step.map(partial(_kept, live)))
        elif isinstance(step, Check) or not live.isdisjoint(step.writes):
            kept.append(_storing(step, live) if isinstance(step, Nest) else step)
    return kept


def _storing(nest: Nest, live: Set[Buffer]) -> Nest:
    stores: list[Store] = [store for store in nest.stores if store.view.buffer.root in live]
    return nest if len(stores) == len(nest.stores) else evolve(nest, stores=tuple(stores))
