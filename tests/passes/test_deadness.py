"""Deadness ends at a Merge of both sides of one predicate, and at no other."""

from devices.dtypes import BOOL
from scheduler.passes.deadness import possibly_dead
from tests.graphs import Graph


def is_checked(build):
    g = Graph()
    x, p, q = g.placeholder("x"), g.placeholder("p", BOOL), g.placeholder("q", BOOL)
    y = g.Neg(build(g, x, p, q), name="after")
    return "after" in possibly_dead(g.subgraph([x, p, q], [y]).body().graph)


def test_what_follows_a_cond_is_live():
    assert not is_checked(lambda g, x, p, q: g.switch_cond(p, g.Sin, lambda x: 1.0, x)[0])


def test_what_follows_nested_conds_is_live():
    def nested(g, x, p, q):
        return g.switch_cond(
            p, lambda x, q: g.switch_cond(q, g.Sin, g.Cos, x), lambda x, q: x, x, q
        )[0]

    assert not is_checked(nested)


def test_a_merge_of_two_predicates_may_be_dead():
    assert is_checked(lambda g, x, p, q: g.Merge(g.Switch(x, p)[0], g.Switch(x, q)[1])[0])


def test_a_merge_of_one_side_twice_may_be_dead():
    assert is_checked(lambda g, x, p, q: g.Merge(g.Switch(x, p)[1], g.Switch(g.Neg(x), p)[1])[0])


def test_a_cond_in_an_open_branch_may_be_dead():
    assert is_checked(lambda g, x, p, q: g.Merge(*g.Switch(g.Switch(x, q)[0], p))[0])


def test_a_side_with_a_further_condition_may_be_dead():
    def lopsided(g, x, p, q):
        no, yes = g.Switch(x, p)
        return g.Merge(no, g.Identity(yes, after=[g.Identity(g.Switch(x, q)[1])]))[0]

    assert is_checked(lopsided)
