"""Make an async test a property, which is checked on each kind of device."""

from functools import wraps

import hypothesis
import pytest

from tests.simulation import simulated
from tests.strategies import KINDS, conditions


def on_each_kind(*strategies, **options):
    """The test takes a value of each strategy, and then the `conditions(kind, **options)`."""

    def decorate(test):
        def check(kind, examples, seed=None, on_example=lambda: None):
            @hypothesis.settings(max_examples=examples)
            @hypothesis.given(*strategies, conditions(kind, **options))
            @wraps(test)
            def holds(*args, **kwargs):
                simulated(test)(*args, **kwargs)
                on_example()

            (holds if seed is None else hypothesis.seed(seed)(holds))()

        @pytest.mark.parametrize("kind", KINDS)
        def test_on(kind):
            check(kind, hypothesis.settings().max_examples)

        test_on.check = check  # For tools/search_schedules.py.
        return test_on

    return decorate
