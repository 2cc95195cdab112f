"""An expression for each NumPy function, operator and method that can be traced, and its inputs.

a, b  matrices          p  one in (0, 1)       m, w  masks          i, j  integers in [1, 50)
u, v  as many elements, in a vector            k  positions in those     s  a short, sorted vector
r     a row of `a`      c  a stack of 3 by 3 matrices      t  vectors of 3      z  a complex matrix
d     a square matrix   h  a positive definite one         g  a tall one
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

_SHORT = 100

# Each line is a form of call, and the functions that are called so.
_FAMILIES = {
    "np.{}(a)": """absolute arcsinh arctan cbrt ceil conjugate cos cosh deg2rad degrees exp exp2
        expm1 fabs floor isfinite isinf isnan modf negative positive rad2deg radians reciprocal rint
        sign signbit sin sinh square tan tanh trunc fix round around sinc nan_to_num isposinf
        isneginf copy zeros_like ones_like ravel transpose matrix_transpose flip flipud fliplr rot90
        atleast_1d atleast_2d atleast_3d squeeze tril triu diff ediff1d gradient trapezoid sort
        argsort unique cov corrcoef linalg.matrix_transpose linalg.norm linalg.matrix_norm
        linalg.vector_norm fft.rfft fft.ihfft fft.rfft2 fft.rfftn fft.fftshift fft.ifftshift""",
    "np.{}(p)": "arccos arcsin arctanh log log10 log1p log2 sqrt",
    "special.{}(p)": "erf erfc expit log_expit logit ndtr",
    "special.{}(a, p)": "xlogy xlog1py",
    "np.{}(z)": """real imag angle iscomplex isreal fft.fft fft.ifft fft.irfft fft.hfft fft.fft2
        fft.ifft2 fft.irfft2 fft.fftn fft.ifftn fft.irfftn""",
    "np.{}(a, b)": """add arctan2 copysign divide divmod equal floor_divide fmax fmin fmod greater
        greater_equal heaviside hypot less less_equal logaddexp logaddexp2 maximum minimum multiply
        not_equal remainder subtract isclose allclose array_equal append vdot vecdot
        linalg.vecdot""",
    "np.{}(p, a)": "power float_power",
    "np.{}(i)": "bitwise_count invert unique sort argsort cumsum",
    "np.{}(i, j)": """bitwise_and bitwise_or bitwise_xor left_shift right_shift floor_divide
        remainder fmod isin""",
    "np.{}(m)": "logical_not nonzero argwhere flatnonzero count_nonzero",
    "np.{}(m, w)": "logical_and logical_or logical_xor",
    "np.{}(a, 0)": """sum mean std max argmax median cumsum nansum nanmax sort argsort
        expand_dims""",
    "np.{}(a, 1)": """sum mean var std max min amax amin ptp argmax argmin median average cumsum
        nansum nanmean nanvar nanstd nanmax nanmin nanargmax nanargmin nanmedian nancumsum
        count_nonzero all any rollaxis pad roll""",
    "np.{}(1 + a / 1000, axis=1)": "prod nanprod cumprod nancumprod cumulative_prod",
    "np.{}(u)": "sum mean std max argmax median cumsum cumulative_sum sort argsort histogram",
    "np.{}(a, 0.3, 1)": "quantile percentile nanquantile nanpercentile",
    "np.{}([a, b])": "concatenate stack vstack hstack dstack column_stack block",
    "np.{}(a, 2)": "split array_split vsplit hsplit tile repeat partition argpartition",
    "np.{}(d, h)": "matmul dot inner linalg.matmul linalg.solve",
    "np.{}(a, b, 2)": "tensordot",
    "np.{}(r, r)": "outer linalg.outer kron add.outer meshgrid",
    "np.{}(u, s)": "convolve correlate digitize isin",
    "np.{}(t, t[::-1])": "cross linalg.cross",
    "np.linalg.{}(c)": "diagonal trace det inv",
    "np.linalg.{}(h)": "inv slogdet cholesky eigh eigvalsh cond",
    "np.linalg.{}(g)": "svdvals qr pinv matrix_rank",
    "np.{}.reduce(a, 1)": "add maximum fmax logaddexp hypot",
    "np.{}.accumulate(a, 1)": "add maximum logaddexp",
    "a * np.{}(a)": "ndim size iscomplexobj isrealobj",
    "a[np.{}(a)]": "tril_indices_from triu_indices_from",
    "a + np.{}(a, like=a)": "array asarray asanyarray",
    "r * np.{}(len(r), like=r)": "eye identity tri",
    "a.{}()": """all any argmax argmin argsort conj conjugate copy cumsum flatten max mean min
        nonzero ravel round squeeze std sum transpose var""",
    "a.{}": "T mT real",
    "a * a.{}": "size itemsize nbytes",
    "a {} b": "+ - * / // % < <= > >= == !=",
    "i {} j": "& | ^ << >> // %",
    "{}": "-a +a abs(a) ~i p**a a**2 a**3 d@h a@r divmod(a,b)",
}

_OTHERS = """
np.arccosh(p + 1); np.ldexp(a, i); np.clip(a, -1, 1); np.where(m, a, b); np.where(m, a, 0)
np.select([m, w], [a, b]); np.astype(a, np.int32); np.full_like(a, 2); np.empty_like(a).size * a
np.ones(a.shape, like=a); a + np.zeros(a.shape, a.dtype, like=a); np.full(a.shape, 2.0, like=a)
np.empty(a.shape, like=a).size * a; u + np.arange(u.size, like=u)
np.linspace(r, r + 1, len(a)); a * np.shape(a)[0]; a.astype(np.result_type(a, i))
np.reshape(a, (2, -1)); np.swapaxes(a, 0, 1); np.moveaxis(c, 0, -1); np.broadcast_to(r, a.shape)
np.broadcast_arrays(a, r); np.resize(a, (3, a.size // 2)); np.unstack(t, axis=1); np.dsplit(c, 3)
np.lib.stride_tricks.sliding_window_view(u, 4); np.pad(a, 2, "reflect"); np.pad(a, 2, "edge")
np.roll(a, 3, 1); np.repeat(a, 2, 0); np.insert(a, 1, 0, 1); np.delete(a, 1, 1); np.delete(u, 1)
a[1:, ::2]; u[k]; a[i[:, 0] % 2]; a[:, i[0] % 2]; a[i % 2, j % 2]; a[m]; a[m[:, 0]]; np.take(u, k)
np.take_along_axis(a, i % 2, 1); np.compress(m[0], a, 1); np.extract(m, a); np.choose(i % 2, [a, b])
np.unravel_index(k, a.shape); np.searchsorted(s, u); np.searchsorted(np.sort(u), v)
np.lexsort((u, k)); np.bincount(k); np.bincount(k, u); np.unique(i, True, True, True)
np.histogram(u, s); np.average(a, 1, p); np.polyval(s[:5], a); np.interp(u, s, s * s)
np.argpartition(-a, 3, 1)[:, :3]; np.argsort(a)[:, ::-1][:, :3]; np.sort(u)[-3:]
np.partition(u, u.size // 2); np.argpartition(a, 2, 0); np.argsort(a, stable=True)
np.matvec(a, r); np.vecmat(r, a.T); np.linalg.tensordot(d, h, axes=1); c @ c
np.linalg.multi_dot([a, b.T, a[:, 0]]); np.einsum("ij,ij->i", a, b); np.einsum("ij,kj->ik", d, h)
np.einsum("ij->j", a); np.diag(r); np.diagflat(r); np.diagonal(c, 0, 1, 2); np.trace(c, 0, 1, 2)
a * a[np.diag_indices_from(a[:2, :2])].sum(); np.linalg.matrix_power(d, 5)
np.linalg.norm(a, axis=1); np.linalg.norm(a, 1); np.linalg.norm(d, 2); np.linalg.svd(d)
np.linalg.svd(g, full_matrices=False); np.linalg.lstsq(g, g[:, 0] + 1)
a @ a.T; np.linalg.eigh(c); np.bitwise_xor.reduce(i, 1)
a.argpartition(2); a.astype(np.float64); (i % 2).choose([a, b]); a.clip(0, 1); d.dot(h); z.imag
a.compress(m[0], 1); (1 + a / 1000).cumprod(1); (1 + a / 1000).prod(1); c.diagonal(0, 1, 2)
a.repeat(2, 1); a.reshape(-1, 2); s.searchsorted(u); a.swapaxes(0, 1); u.take(k); c.trace(0, 1, 2)
a * (a.device == "cpu")
"""

# These write to a copy of `a` or of `u`, which is then the result.
_STATEMENTS = """
a += b; a[1:] = b[1:]; a[m] = 0; a[m] = b[m]; u[k] = v; np.add.at(u, k, v); np.copyto(a, b, where=m)
np.fill_diagonal(a, 0); np.put_along_axis(a, i % 2, b, 1); a.fill(1); a.sort(); np.exp(b, out=a)
"""


def _listed(text: str) -> list[str]:
    return [case for line in text.splitlines() for case in line.split("; ") if case]


STATEMENTS = _listed(_STATEMENTS)
CASES = [
    *(form.format(name) for form, names in _FAMILIES.items() for name in names.split()),
    *_listed(_OTHERS),
    *STATEMENTS,
]


def as_function(case: str) -> tuple[Callable[..., Any], list[str]]:
    """The function that a case stands for, and the names of its inputs."""
    names = sorted(name for name in compile(case, "", "exec").co_names if len(name) == 1)
    names = [name for name in names if name.islower()]
    target = "a" if "a" in names else "u"
    writes = f"{target} = {target}.copy(); {case}; return {target}"
    namespace: dict[str, Any] = {"np": np, "special": special}
    body = writes if case in STATEMENTS else f"return {case}"
    exec(f"def case({', '.join(names)}): {body}", namespace)
    return namespace["case"], names


def inputs(rows: int, columns: int, dtype: Any) -> dict[str, Any]:
    """Values for every name. The matrices that are factored are smaller, since that is cubic."""
    random, size = np.random.default_rng(0), rows * columns
    side = max(math.isqrt(size) // 5, 4)

    def noise(*shape: int) -> Any:
        return random.standard_normal(shape).astype(dtype)

    d = noise(side, side) / math.sqrt(side)
    return {
        **{name: noise(rows, columns) for name in "ab"},
        **{name: random.random((rows, columns)) < 0.5 for name in "mw"},
        **{name: random.integers(1, 50, (rows, columns)) for name in "ij"},
        **{name: noise(size) for name in "uv"},
        "p": random.uniform(0.01, 0.99, (rows, columns)).astype(dtype),
        "z": noise(rows, columns) + 1j * noise(rows, columns),
        "k": random.integers(0, size, size),
        "s": np.sort(noise(min(_SHORT, columns))),
        "r": noise(columns),
        "c": noise(size // 9, 3, 3) / 4 + 2 * np.eye(3, dtype=dtype),
        "t": noise(size // 3, 3),
        "d": d,
        "h": d @ d.T + np.eye(side, dtype=dtype),
        "g": noise(4 * side, side // 2),
    }
