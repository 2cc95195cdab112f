"""The fused LSTM and GRU cells of TensorFlow 1, and greedy decoding of what such layers emit."""

from typing import Any, TypeAlias

import numpy as np

from devices.dtypes import FLOATS
from devices.errors import invalid
from devices.kernels import T, Tensor, kernel
from devices.kernels.numerics import widened
from devices.kernels.operands import check_rank, check_shape, integer, zeros

Gates: TypeAlias = tuple[
    Tensor[T], Tensor[T], Tensor[T], Tensor[T], Tensor[T], Tensor[T], Tensor[T]
]

_GATES = "i cs f o ci co h"


@kernel("LSTMBlockCell", outputs=_GATES, shaped_by="", T=FLOATS)
def lstm_block_cell(
    x: Tensor[T],
    cs_prev: Tensor[T],
    h_prev: Tensor[T],
    w: Tensor[T],
    wci: Tensor[T],
    wcf: Tensor[T],
    wco: Tensor[T],
    b: Tensor[T],
    /,
    *,
    forget_bias: float = 1.0,
    cell_clip: float = 3.0,
    use_peephole: bool = False,
) -> Gates[T]:
    check_rank(x, 2, "x")
    peepholes = (wci, wcf, wco) if use_peephole else ()
    gates = _lstm(1, x[None], cs_prev, h_prev, w, b, peepholes, "icfo", forget_bias, cell_clip)
    return tuple(gates[:, 0])


@kernel("BlockLSTM", outputs=_GATES, shaped_by="", T=FLOATS)
def block_lstm(
    seq_len_max: Tensor[np.int64],
    x: Tensor[T],
    cs_prev: Tensor[T],
    h_prev: Tensor[T],
    w: Tensor[T],
    wci: Tensor[T],
    wcf: Tensor[T],
    wco: Tensor[T],
    b: Tensor[T],
    /,
    *,
    forget_bias: float = 1.0,
    cell_clip: float = 3.0,
    use_peephole: bool = False,
) -> Gates[T]:
    steps, peepholes = integer(seq_len_max, "seq_len_max"), (wci, wcf, wco) if use_peephole else ()
    return tuple(_lstm(steps, x, cs_prev, h_prev, w, b, peepholes, "icfo", forget_bias, cell_clip))


@kernel("BlockLSTMV2", outputs=_GATES, shaped_by="", T=FLOATS)
def block_lstm_v2(
    seq_len_max: Tensor[np.int64],
    x: Tensor[T],
    cs_prev: Tensor[T],
    h_prev: Tensor[T],
    w: Tensor[T],
    wci: Tensor[T],
    wcf: Tensor[T],
    wco: Tensor[T],
    b: Tensor[T],
    /,
    *,
    cell_clip: float = 0.0,
    use_peephole: bool = False,
) -> Gates[T]:
    steps, peepholes = integer(seq_len_max, "seq_len_max"), (wci, wcf, wco) if use_peephole else ()
    return tuple(_lstm(steps, x, cs_prev, h_prev, w, b, peepholes, "ifco", 0, cell_clip))


@kernel("GRUBlockCell", outputs="r u c h", shaped_by="", T=FLOATS)
def gru_block_cell(
    x: Tensor[T],
    h_prev: Tensor[T],
    w_ru: Tensor[T],
    w_c: Tensor[T],
    b_ru: Tensor[T],
    b_c: Tensor[T],
    /,
) -> tuple[Tensor[T], Tensor[T], Tensor[T], Tensor[T]]:
    check_rank(x, 2, "x")
    check_rank(h_prev, 2, "h_prev")
    inputs, cells = x.shape[1], h_prev.shape[1]
    check_shape(w_ru, (inputs + cells, 2 * cells), "w_ru")
    check_shape(w_c, (inputs + cells, cells), "w_c")
    check_shape(b_ru, (2 * cells,), "b_ru")
    check_shape(b_c, (cells,), "b_c")
    h = widened(h_prev)
    gates = _sigmoid(np.concatenate([x, h], 1) @ w_ru + b_ru)
    r, u = gates[:, :cells], gates[:, cells:]
    c = np.tanh(np.concatenate([x, h * r], 1) @ w_c + b_c)
    return tuple(np.array([r, u, c, u * (h - c) + c], x.dtype))


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def _lstm(
    steps: int,
    x: Any,
    cs: Any,
    h: Any,
    w: Any,
    b: Any,
    peepholes: tuple[Any, ...],
    order: str,
    forget_bias: float,
    cell_clip: float,
) -> Any:
    """All the gates at each time, and zeros after `steps`. `order` is that of the weights."""
    check_rank(x, 3, "x")
    check_rank(cs, 2, "cs_prev")
    (length, batch, inputs), cells = x.shape, cs.shape[1]
    check_shape(cs, (batch, cells), "cs_prev")
    check_shape(h, (batch, cells), "h_prev")
    check_shape(w, (inputs + cells, 4 * cells), "w")
    check_shape(b, (4 * cells,), "b")
    for name, peephole in zip(("wci", "wcf", "wco"), peepholes, strict=False):
        check_shape(peephole, (cells,), name)
    if not 0 <= steps <= length:
        raise invalid(f"Input 'seq_len_max' must be from 0 to {length}, not {steps}.")

    gates = zeros((7, length, batch, cells), x.dtype)
    if not gates.size:
        return gates
    w, cs, places = widened(w), widened(cs), [order.index(gate) for gate in "icfo"]
    for step, driven in enumerate(x[:steps] @ w[:inputs] + b):
        i, c, f, o = (driven + h @ w[inputs:]).reshape(batch, 4, cells).swapaxes(0, 1)[places]
        if peepholes:
            i, f = i + cs * peepholes[0], f + cs * peepholes[1]
        i, f, ci = _sigmoid(i), _sigmoid(f + forget_bias), np.tanh(c)
        cs = ci * i + cs * f
        if cell_clip > 0:
            cs = cs.clip(-cell_clip, cell_clip)
        o, co = _sigmoid(o + cs * peepholes[2] if peepholes else o), np.tanh(cs)
        h = co * o
        gates[:, step] = i, cs, f, o, ci, co, h
    return gates
