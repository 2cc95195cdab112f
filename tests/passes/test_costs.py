import pytest

from devices.costs import Kernel, estimate


def cost(op, *shapes):
    return estimate(Kernel("node", op, shapes[:-1], shapes[-1:]))


def test_a_product_costs_its_arithmetic_however_it_is_transposed():
    plain = cost("MatMul", (512, 2048), (2048, 1024), (512, 1024))
    assert cost("MatMul", (2048, 512), (1024, 2048), (512, 1024)) == pytest.approx(plain)
    doubled = cost("MatMul", (1024, 4096), (4096, 2048), (1024, 2048))
    assert doubled / plain == pytest.approx(8, rel=0.05)


@pytest.mark.parametrize("weights", [(16, 512, 512), (512, 512)])
def test_a_batch_of_products_costs_as_many(weights):
    one = cost("MatMul", *[(512, 512)] * 3)
    batch = cost("BatchMatMulV2", (16, 512, 512), weights, (16, 512, 512))
    assert batch == pytest.approx(16 * one, rel=0.05)


def test_a_convolution_costs_its_windows_and_so_do_its_gradients():
    images, filter = (4, 56, 56, 64), (3, 3, 64, 64)
    forward = cost("Conv2D", images, filter, images)
    assert 7 < forward / cost("Conv2D", images, (1, 1, 64, 64), images) < 9
    assert forward > 5 * cost("DepthwiseConv2dNative", images, (3, 3, 64, 1), images)
    assert cost("Conv2DBackpropInput", (4,), filter, images, images) == pytest.approx(forward, 0.01)
    assert cost("Conv2DBackpropFilter", images, (4,), images, filter) == pytest.approx(
        forward, 0.01
    )


def test_views_and_gathers_do_not_read_a_whole_table():
    table = (10**6, 64)
    assert cost("Reshape", table, (1,), (64 * 10**6,)) == cost("Reshape", (1,), (1,), (1,))
    assert cost("GatherV2", table, (8,), (), (8, 64)) == cost(
        "GatherV2", (9, 64), (8,), (), (8, 64)
    )


@pytest.mark.parametrize(
    "op", ["MatMul", "Conv2D", "DepthwiseConv2dNative", "Svd", "GatherV2", "?"]
)
@pytest.mark.parametrize("shape", [(), (0,), (0, 0, 0, 0), (3,)])
@pytest.mark.parametrize("count", [0, 1, 3, 4])
def test_any_shapes_have_a_cost(op, shape, count):
    assert 0 < cost(op, *[shape] * count) < 1e-4
