"""precision="int8" is close to the exact answer, keeps rows apart, and loses no weight."""

import gc
import tracemalloc

import llvmlite.binding as llvm
import numpy as np
import pytest
from attrs import evolve
from hypothesis import given
from hypothesis import strategies as st

import scheduler
from devices.dtypes import BFLOAT16, INT32
from devices.weights import Weight
from scheduler.compiler.native.codegen.ir import ADDRESS, IrFunction, Pointer
from scheduler.compiler.native.codegen.machine import HOST, IS_X86
from scheduler.compiler.native.codegen.quantized import add_dots
from scheduler.compiler.native.codegen.target import Dots
from scheduler.compiler.native.quantizing import Spill
from tests.native.lowered import AVX512, SSE, Lowered, counted, floats
from tests.simulation import bits

targets = st.sampled_from([HOST, evolve(HOST, threads=1), AVX512, SSE])
W = floats(700, 1000) / 26


def quantized(build, *arguments, steady=1, **options):
    lowered = Lowered(build, *arguments, steady=steady, is_int8=True, **options)
    [result], [exact] = lowered(*arguments), lowered.expected(*arguments)
    assert (result.dtype, result.shape) == (exact.dtype, exact.shape)
    return result, exact


def assert_near(result, exact):
    """It is quantized, and so not as near as float32 would be."""
    assert 1e-4 < np.linalg.norm(result - exact) / np.linalg.norm(exact) < 0.03


def product(g, x, w):
    return g.MatMul(x, w)


@given(
    targets,
    st.sampled_from([1, 2, 5, 23]),
    st.sampled_from([(33, 1000), (250, 133), (4100, 32)]),
    st.booleans(),
    st.booleans(),
)
def test_products(target, rows, shape, is_turned, is_open):
    def build(g, x, w, bias):
        return g.BiasAdd(g.MatMul(x, w, transpose_b=is_turned), bias)

    w, bias = floats(*shape), floats(shape[1])
    arguments = floats(rows, shape[0], seed=1), w.T.copy() if is_turned else w, bias
    assert_near(*quantized(build, *arguments, steady=2, target=target, is_open=is_open))


@given(targets, st.sampled_from([1, 2]), st.sampled_from(["SAME", "VALID"]), st.booleans())
def test_convolutions(target, stride, padding, is_open):
    def build(g, x, w):
        return g.Conv2D(x, w, strides=(1, stride, stride, 1), padding=padding)

    images = floats(2, 7, 9, 43) * np.float32([1, 1000])[:, None, None, None] + 1
    result, exact = quantized(build, images, floats(3, 3, 43, 90), target=target, is_open=is_open)
    for pair in zip(result, exact, strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("sign", [1, -1])
def test_no_sum_overflows_at_the_extremes(sign):
    x, w = np.ones((3, 4096), np.float32), np.full((4096, 32), sign, np.float32)
    w[1::2, 1], w[:, 2], w[1:, 3] = 0, 0, 0
    result, exact = quantized(product, x, w)
    np.testing.assert_allclose(result, exact, rtol=0.02)


def test_no_row_changes_anothers_answer():
    x = floats(9, 700)
    x[1], x[2], x[3], x[4, 5], x[5, 6] = 0, x[2] * 1e30, x[3] * 1e-30, np.nan, np.inf
    lowered = Lowered(product, x, W, steady=1, is_int8=True, is_open=True, however_small=False)
    [together] = lowered(x, W)
    for row, answer in zip(x, together, strict=True):
        np.testing.assert_array_equal(lowered(row[None], W)[0][0], answer)
    assert not together[1].any()
    assert np.isnan(together[4:6]).all()
    for row in (0, 2, 3):
        assert_near(together[row].astype(float), x[row].astype(float) @ W)


def test_no_image_changes_anothers_answer():
    def build(g, x, *filters):
        for filter in filters:
            x = g.Conv2D(x, filter, strides=(1, 1, 1, 1), padding="SAME")
        return x

    x, filters = floats(2, 12, 12, 32), (floats(3, 3, 32, 32), floats(3, 3, 32, 128))
    clean, _ = quantized(build, x, *filters, steady=2)
    x[1, 3, 3, 3] = np.nan
    np.testing.assert_array_equal(quantized(build, x, *filters, steady=2)[0][0], clean[0])


def test_a_weight_that_is_not_finite_spoils_only_its_column():
    w = W.copy()
    w[3, 4], w[5, 6] = np.nan, np.inf
    result, _ = quantized(product, floats(2, 700), w)
    assert np.flatnonzero(np.isnan(result).any(0)).tolist() == [4, 6]


def test_small_weights_and_arguments_stay_exact():
    for w, steady in (floats(100, 100), 1), (W, 0):
        result, exact = quantized(product, floats(3, len(w)), w, steady=steady)
        np.testing.assert_allclose(result, exact, atol=1e-4)


@pytest.mark.parametrize("is_int8", [False, True])
@pytest.mark.parametrize("steady", [0, 1])
def test_a_convolution_of_int32_is_not_taken_for_one_of_bytes(steady, is_int8):
    def build(g, x, filter):
        return g.Conv2D(x, filter, strides=(1, 1, 1, 1), padding="SAME")

    x, filter = ((100 * a).astype(np.int32) for a in (floats(1, 9, 9, 8), floats(3, 3, 8, 16)))
    lowered = Lowered(build, x, filter, steady=steady, is_int8=is_int8)
    np.testing.assert_array_equal(lowered(x, filter), lowered.expected(x, filter))


def test_a_product_of_int8s_stays_exact():
    x, w = ((40 * a).clip(-128, 127).astype(np.int8) for a in (floats(9, 1024), floats(1024, 70)))
    result, exact = quantized(lambda g, x, w: g.BatchMatMulV3(x, w, Tout=INT32), x, w)
    np.testing.assert_array_equal(result, exact)


def test_a_loop_quantizes_its_state_on_each_trip():
    def build(g, x, w):
        loop = counted(g, lambda f, i, h, w: (f.AddV2(f.MatMul(h, w), h), w), 2, x, w)
        return loop(g)[0]

    assert_near(*quantized(build, floats(2, 200), floats(200, 200) / 14))


def test_a_table_is_looked_up_in_the_copy_that_its_product_reads():
    def build(g, ids, table):
        return g.MatMul(g.GatherV2(table, ids, 0), table, transpose_b=True)

    ids, table = np.int32([0, 4999, 17]), floats(5000, 35)
    assert_near(*quantized(lambda g, ids, table: g.GatherV2(table, ids, 0), ids, table))
    lowered = Lowered(build, ids, table, steady=1, is_int8=True)
    assert_near(lowered(ids, table)[0], table[ids] @ table.T)
    assert len(lowered.programs[0]._weights) == 1
    with pytest.raises(scheduler.Error, match="5000 is not in"):
        lowered(ids + 1, table)


@pytest.mark.skipif(not IS_X86, reason="It compiles for other x86 CPUs.")
@pytest.mark.parametrize(
    ("cpu", "dots", "lanes", "instruction"),
    [
        ("alderlake", Dots.VNNI, 8, "vpdpbusd"),
        ("cascadelake", Dots.VNNI, 16, "vpdpbusd"),
        ("skylake-avx512", Dots.PAIRS, 16, "vpmaddubsw"),
    ],
)
def test_each_cpu_gets_its_instruction(cpu, dots, lanes, instruction):
    code = IrFunction(ADDRESS)
    words = Pointer(code.parameters[0], "i32")
    total, x, w = ((words + n * lanes).load(lanes) for n in range(3))
    words.store(add_dots(dots, total, [x], [w]))
    code.return_()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(cpu)
    assert instruction in machine.emit_assembly(llvm.parse_assembly(code.text("f")))


def held():
    gc.collect()
    return sum(t.size for t in tracemalloc.take_snapshot().traces if t.size > W.nbytes // 8)


async def test_the_original_leaves_memory_and_comes_back_whole(runtime):
    w, x = scheduler.Variable(W), floats(2, 700)
    layer = scheduler.function(lambda x: x @ w.read())
    tracemalloc.start()
    try:
        quick = await runtime.instantiate(layer, precision="int8")
        await runtime.assign(w, W * 2)
        assert_near(await quick(x), x @ W * 2)
        assert held() < 0.35 * W.nbytes
    finally:
        tracemalloc.stop()
    exact = await runtime.instantiate(layer)
    assert exact.handle != quick.handle
    np.testing.assert_allclose(await exact(x), x @ W * 2, atol=1e-4)
    assert bits([await runtime.read(w)]) == bits([W * 2])
    await runtime.assign(w, -W)
    assert_near(await quick(x), x @ -W)


def test_bfloat16_comes_back_whole_from_its_file(tmp_path, monkeypatch):
    monkeypatch.setenv("TRIOFLOW_CACHE", str(tmp_path))
    w, spill = W.astype(BFLOAT16), Spill()
    assert bits([spill.unpack(spill.pack(Weight(w)), w.size)]) == bits([w.ravel()])


async def test_without_a_disk_the_original_stays(runtime, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRIOFLOW_CACHE", str(tmp_path / "file"))
    w, x = scheduler.Variable(W), floats(2, 700)
    quick = await runtime.instantiate(scheduler.function(lambda x: x @ w.read()), precision="int8")
    assert_near(await quick(x), x @ W)
    assert bits([await runtime.read(w)]) == bits([W])


async def test_a_bad_precision_is_refused(runtime):
    function = scheduler.function(lambda x: x)
    with pytest.raises(scheduler.Error, match="must be 'int8' or None, not 'int4'"):
        await runtime.instantiate(function, precision="int4")
    with pytest.raises(scheduler.Error, match="needs native code"):
        await runtime.instantiate(function, precision="int8", jit=False)
