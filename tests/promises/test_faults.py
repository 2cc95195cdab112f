"""The faults that tools/plant_faults.py plants keep up with the source."""

import ast
from pathlib import Path

import pytest

from tests.strategies import KINDS
from tools.faults import FAULTS

ROOT = Path(__file__).resolve().parents[2]


def test_each_promise_and_each_kind_has_a_fault():
    assert {fault.promise for fault in FAULTS} == set(range(1, 17))
    assert {fault.kind for fault in FAULTS} == set(KINDS)


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.what)
def test_a_fault_still_applies_and_gives_other_code(fault):
    sources = fault.planted_in(ROOT), (ROOT / fault.file).read_text(encoding="utf-8")
    assert len({ast.dump(ast.parse(source)) for source in sources}) == 2
