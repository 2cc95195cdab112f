"""An expression or two for each NumPy function that can be traced, and inputs for them.

a, b  matrices, 3 by 4     u, v  vectors of 4      c  2 by 3 by 4      d  4 by 4
s     a NumPy scalar       e     empty, 0 by 3     m  a mask, 3 by 4
i, j  positions in [-3, 3): a vector of 3, and a matrix like `a`
n     the Python int 2     q     the Python float 0.3
f     a function that makes an array finite and of full rank
"""

import numpy as np
from scipy import special

UNARY_UFUNCS = """absolute arccos arccosh arcsin arcsinh arctan arctanh bitwise_count cbrt ceil
conjugate cos cosh deg2rad degrees exp exp2 expm1 fabs floor invert isfinite isinf isnan log log10
log1p log2 logical_not modf negative positive rad2deg radians rint sign signbit sin sinh sqrt square
tan tanh trunc""".split()
BINARY_UFUNCS = """add arctan2 bitwise_and bitwise_or bitwise_xor copysign divide divmod equal
float_power floor_divide fmax fmin fmod greater greater_equal heaviside hypot left_shift less
less_equal logaddexp logaddexp2 logical_and logical_or logical_xor maximum minimum multiply
not_equal power remainder right_shift subtract""".split()
REDUCTIONS = """all amax amin any argmax argmin count_nonzero max mean median min nanmax nanmean
nanmedian nanmin nanprod nanstd nansum nanvar nanargmax nanargmin prod ptp std sum var""".split()

_OTHERS = """
special.erf(a); special.erfc(a); special.expit(a); special.logit(a); special.log_expit(a)
special.ndtr(a); special.xlogy(a, v); special.xlog1py(a, v); np.ldexp(a, j)
np.reciprocal(a + (a == 0))

-a; +a; abs(a); ~a; a + 1; 2 - a; a * 2.5; 1 / a; a // 2; 7 // a; a % 3; a % -3; a // 0; a % 0
a ** 2; a ** 3; a ** -1; a ** 0.5; 2 ** a; a & b; a | 1; a ^ b; a << 2; a >> 1; divmod(a, 2)
a < 300; -300 < a; a == 2**70; a >= n; a != q; a + n; q * a; a + 300; a + n * 150; a * s; s + q
n + q; n // 3; n ** -1; -n * a; (1 - (n > 1)) * a; np.sqrt(q) * a; np.add(n, n); n < 3
a + [s, s, 1, 2]; np.float32(2) * a; np.int8(2) + a; np.ones(4, np.float32) * a; a + j; a < j; a * m
a + 1j

np.add(a, b, dtype=np.float64); np.add.outer(u, v); np.multiply.outer(a, v); np.greater.outer(u, i)
np.add.reduce(a); np.multiply.reduce(a, 1); np.maximum.reduce(a, None); np.logical_or.reduce(a)
np.subtract.reduce(a, 1); np.bitwise_xor.reduce(c, (0, 2), keepdims=True); np.logaddexp.reduce(a)
np.bitwise_and.reduce(e); np.fmax.reduce(a, initial=1); np.add.accumulate(a); np.minimum.reduce(e)
np.maximum.accumulate(a, 1); np.subtract.accumulate(v); np.logical_and.accumulate(c, 1)

a.sum(0, None, None, True)
a.sum(where=m); a.sum(0, np.float32); a.sum(initial=3); a.max(1, initial=1, where=m); a.sum(())
a.mean(1, where=m); a.var(ddof=1); a.std(0, ddof=3); a.var(1, where=m); a.all(where=m)
e.max(initial=1); a.mean(dtype=np.float64); np.nanvar(a, 0, ddof=1); a.prod(1, keepdims=True)
a.argmin(keepdims=True); a.cumsum(); a.cumprod(1); np.cumsum(s); np.nancumsum(a, 0)
np.nancumprod(v); np.cumsum(e, 0); np.cumulative_sum(a, axis=1, include_initial=True)
np.cumulative_prod(v, include_initial=True)

np.average(a); np.average(a, 1, [1, 2, 3, 4]); np.average(a, weights=j + 4, returned=True)
np.quantile(a, 0.3); np.percentile(a, [10, 50, 100], 1); np.quantile(c, q, (0, 2), keepdims=True)
np.nanquantile(a, [0.4], 0); np.nanpercentile(a, 30, method="lower")
np.quantile(v, 0.5, method="nearest"); np.quantile(v, 0.4, method="midpoint")
np.quantile(v, 0.4, method="higher"); np.quantile(a, 2); np.cov(a); np.cov(u, v, bias=True)
np.cov(a, rowvar=False); np.corrcoef(a); np.corrcoef(v)

a[1]; a[-1, -2]; a[:, 1:3]; a[::-1, ::2]; a[None, ..., 1]; c[..., None, :]; a[5:]; a[3]; a[0, 0, 0]
a[n]; a[-n, n]; a[n:]; a[:, n - 1 : n + 1]; a[::-n]; a[n + 1]; s[...]; s[None]; a[-9:9]; a[2:0:-1]
a[i]; a[:, j]; a[i, i]; a[i[:, None], j]; c[:, i, i]; c[0, :, i]; c[[0, 1], :, [1, -1]]; a[i + 5]
c[:, [0], ..., [1]]; c[[1], None, i]; a[[]]; a[[0, 3]]; a[i - 5]; a[:, [n, 0]]; e[:, i]; e[[], []]
a[m]; a[m[:, 0]]; a[:, m[0]]; c[:, m]; c[1, m]; a[m[:, 0], 1]; a[[True, False, True]]; a[m[0]]
a[True]; a[m[0, 0]]; a[a > 9]; a[m.nonzero()]; a[m][1:]; a[m][-1]; a[m][b[m] > 0]; a[1.0]

a[m] * 2 + b[m]; a[m].sum(); a[m].mean(); a[m].std(); a[m].max(); a[m].argmax(); np.median(a[m])
a[m] @ b[m]; a[m[:, 0]] @ v; a[m[:, 0]].T @ b[m[:, 0]]; a[m].size; np.sort(a[m]); a[m & ~m].max()
np.concatenate([a[m], v]); a[m].reshape(-1, 1); np.zeros_like(a[m]); np.linalg.norm(a[m])
a[m].cumsum()

np.take(a, j); a.take(i, 1); np.take(v, j * 3, mode="wrap"); np.take(v, j * 3, mode="clip")
np.take_along_axis(a, j, 1); np.take_along_axis(a, j[:1], 0); np.take_along_axis(a[:1], j, 1)
np.nonzero(a); np.where(a); np.argwhere(c); np.flatnonzero(a); np.extract(m, a); a.compress(m[0], 1)
np.delete(a, [0, -1], 1); np.choose(j % 2, [a, v]); np.unravel_index(j + 3, (2, 3))
np.insert(v, 1, s); np.insert(a, [0, 2], 1, axis=1); np.insert(a, 1, v, 0); np.append(a, v)
np.append(a, b, 0)

a.reshape(2, -1); a.reshape((4, 3), order="F"); a.reshape(5); a.ravel(); a.flatten("F")
s.reshape(1); a.reshape(n, -1); a.T; c.mT; c.transpose(1, 0, 2); c.transpose(); c.swapaxes(0, -1)
np.moveaxis(c, 0, 2); np.rollaxis(c, 2); np.linalg.matrix_transpose(c); np.expand_dims(a, (0, -1))
a[None, :1].squeeze(); a.squeeze(0); np.atleast_1d(s); np.atleast_2d(v, a); np.atleast_3d(v)
np.broadcast_to(v, (2, 4)); np.broadcast_arrays(a, v); np.meshgrid(u, i)
np.meshgrid(u, i, v, indexing="ij", sparse=True); np.flip(a); np.flip(c, 1); np.flipud(a)
np.fliplr(a); np.rot90(a); np.rot90(c, 3, (2, 0)); np.rot90(a, 2)
np.lib.stride_tricks.sliding_window_view(a, (2, 3)); np.resize(v, (3, 3)); np.shape(a); np.ndim(a)
np.size(a, 1); a.astype(np.result_type(a, q, np.int8)); np.iscomplexobj(a); np.isrealobj(a)
a.nbytes

np.concatenate([a, j], 1); np.concatenate([a, v], None); np.concatenate([a, v]); np.concatenate(c)
np.stack([u, v], -1); np.stack([s, 1]); np.vstack([a, v]); np.hstack([u, s]); np.hstack([a, b])
np.dstack([a, b]); np.column_stack([a, i]); np.block([[a, b], [u, v]]); np.unstack(c, axis=1)
list(a); np.split(a, 2, 1); np.split(a, 2); np.split(v, [1, 3, 9]); np.array_split(v, 3)
np.vsplit(a, 3); np.hsplit(a, [1]); np.dsplit(c, 2); np.tile(a, 2); np.tile(v, (2, 1, 2))
a.repeat(2); a.repeat([1, 0, 2], 0); np.roll(a, 5); np.roll(a, (1, -1), (0, 1)); np.roll(a, n, 1)
np.pad(a, 1); np.pad(v, (2, 0), constant_values=s)
np.pad(a, ((1, 2), (0, 1)), constant_values=((1, 2), (3, 4))); np.pad(a, 5, "reflect")
np.pad(a, (1, 2), "edge"); np.pad(v, 6, "wrap"); np.pad(a, 2, "symmetric"); np.pad(a, -1)

a.copy(); np.copy(a); a.astype(bool); a.astype(np.float32); np.astype(j * 100.0, np.int8)
a.astype(complex); np.zeros_like(a); np.ones_like(a, int, shape=2); np.full_like(a, s)
np.full_like(a, 2.5); np.empty_like(e); np.zeros(3, like=a); np.ones((2, n), bool, like=a)
np.full(2, s, like=a); np.empty(0, like=a); np.array([s, 1], like=a)
np.asarray(np.eye(3), like=a)[i]; np.asanyarray(a, float, like=a); np.eye(2, like=a)
np.identity(2, like=a); np.tri(2, like=a); np.arange(n, like=a); np.arange(1, 5, like=a)
np.linspace(s, 2, 4)

np.where(m, a, 0); np.where(a, q, v); np.where(m, 1, 2.0); np.select([m, a > 0], [a, v], 1)
a.clip(-1, 1); np.clip(a, v, None); np.clip(a, -999, n); np.clip(a, 2, 1); np.clip(a, max=q)
a.round(); np.around(a, 1); np.round(a * 5, -1); np.fix(a); a.real; a.imag; np.angle(a); a.conj()
np.iscomplex(a); np.isreal(a); np.isposinf(a); np.isneginf(a); np.nan_to_num(a); np.sinc(a)
np.isclose(a, b, atol=1); np.isclose(a, a, equal_nan=True); np.allclose(a, a); np.array_equal(a, b)

np.sort(a); np.sort(c, 0); np.sort(a, None); a.argsort(stable=True); np.argsort(a, 0, "stable")
np.sort(e); np.partition(v, 1)[1]; v[np.argpartition(v, 2)[2]]; np.lexsort((u, m[0]))
np.searchsorted(np.sort(v), a); v.searchsorted(b, "right", v.argsort()); np.digitize(a, [-1, 0, 2])
np.digitize(a, [2, 0], True); np.isin(a, v); np.unique(a); np.unique(a, True, True, True)
np.bincount(i + 3); np.bincount(i + 3, v[1:], 9)

a @ d; a @ v; v @ d; u @ v; c @ d; c @ v; a @ c.mT; i @ c; a @ b; e @ a; e.T @ e; a @ s; a @ j.T
a.dot(v); np.dot(c, c.mT); np.dot(a, s); np.vdot(a, b); np.inner(a, c); np.outer(a, v)
np.linalg.outer(u, v); np.tensordot(c, a); np.tensordot(a, c, (0, 1)); np.tensordot(u, v, 0)
np.linalg.tensordot(a, d, axes=1); np.vecdot(a, v); np.linalg.vecdot(a, b, axis=0)
np.linalg.matmul(a, d); np.linalg.multi_dot([i, j, np.tanh(d)]); np.einsum("ij,kj", a, b)
np.einsum("...j,j->...", c, v); np.einsum("ii", d); np.einsum("ii->i", d); np.einsum("ji", a)
np.einsum("ij,jk,i,l->lk", j, np.tanh(d), i, i); np.einsum("i...,i...", a, b[:, :1])
np.einsum("ij,ij->ji", a, b[:1]); np.einsum(a, [0, 1], v, [1], [0]); np.einsum("ij->", a)
np.einsum("i,i", v, i)

np.tril(a); np.triu(c, 1); np.diag(v, -1); np.diag(a, 1); c.diagonal(0, 2, 0)
np.diagflat(a[:2, :2]); a.trace(); np.linalg.trace(c); np.linalg.diagonal(c, offset=-1)
np.kron(a, v); np.cross(a[:, 1:], v[1:]); np.linalg.cross(a, b, axis=0)
np.linalg.matrix_power(d, 3); np.linalg.matrix_power(d, 0); np.linalg.norm(c)
np.linalg.norm(a, axis=1, keepdims=True); np.linalg.norm(v, 1); np.linalg.norm(v, 0)
np.linalg.norm(v, 3); np.linalg.norm(v, np.inf); np.linalg.norm(a, 1)
np.linalg.norm(c, -np.inf, (2, 0)); np.linalg.vector_norm(c, axis=(0, 1)); np.linalg.matrix_norm(c)
np.linalg.inv(np.nan_to_num(np.tanh(d)) + 5 * np.eye(4)); np.linalg.inv(j @ j.T * 0)
np.linalg.det(np.nan_to_num(np.tanh(c[..., 1:]))); np.linalg.det(j[:, 1:]); np.linalg.det(a)
np.linalg.slogdet(np.nan_to_num(np.tanh(d)) - 5 * np.eye(4))
np.linalg.solve(np.nan_to_num(np.tanh(d)) + 5 * np.eye(4), np.nan_to_num(np.tanh(v)))
np.linalg.solve(j @ j.T + np.eye(3), np.nan_to_num(np.tanh(c)))
np.linalg.cholesky(np.nan_to_num(np.tanh(d)) + 5 * np.eye(4)); np.linalg.cholesky(-j @ j.T)
np.linalg.cholesky(np.nan_to_num(np.tanh(d)) + 5 * np.eye(4), upper=True)
np.linalg.svdvals(f(c)); np.linalg.svd(f(a), compute_uv=False); np.linalg.svd(f(a), False)
np.linalg.svd(f(d)); np.linalg.svd(f(d), hermitian=True); np.linalg.svdvals(v); np.linalg.svd(e).S
np.linalg.svd(f(d), compute_uv=False, hermitian=True); np.linalg.eigh(f(d)); np.linalg.eigh(a)
np.linalg.eigh(f(c[..., 1:]), "U").eigenvectors ** 2; np.linalg.eigvalsh(f(d), "U")
np.linalg.qr(f(c)); np.linalg.qr(f(a).T); np.linalg.qr(f(a), "complete"); np.linalg.qr(f(a).T, "r")
np.linalg.pinv(f(c)); np.linalg.pinv(f(a).T, rtol=None); np.linalg.pinv(f(d), 1e-4, True)
np.linalg.pinv(e.astype(float)); np.linalg.lstsq(f(a).T, f(v)); np.linalg.lstsq(f(a), f(b), 1e-4)
np.linalg.lstsq(f(a).T, f(d)); np.linalg.lstsq(j.T * 0, f(v)); np.linalg.lstsq(a, v)
np.linalg.matrix_rank(f(c)); np.linalg.matrix_rank(j, 3); np.linalg.matrix_rank(v)
np.linalg.cond(f(d) + 5 * np.eye(4)); np.linalg.cond(j * 0, -2); np.linalg.norm(f(a), "nuc")
np.linalg.norm(f(c), 2, (2, 0), True); np.linalg.matrix_norm(f(c), ord=-2)
np.linalg.matrix_power(f(d) + 5 * np.eye(4), -2)
a[np.triu_indices_from(a, 1)]; a[np.tril_indices_from(a, k=-1)]; d[np.diag_indices_from(d)]
np.histogram(a, 3)[0]; np.histogram(j); np.histogram(a, 4, (-1, 1)); np.histogram(e, 2)
np.histogram(j * 0, 2); np.histogram(j, [-2, 0, 1], weights=j); np.histogram(a, i)

np.diff(a); np.diff(a, 2, 0); np.diff(v, prepend=0, append=u); np.ediff1d(a); np.gradient(a, 0.5)
np.trapezoid(a); np.trapezoid(a, i, axis=0); np.polyval(v, a); np.interp(a, [-1, 0, 1, 2], v)
np.convolve(v, u[:2]); np.convolve(u[:2], v, "same"); np.correlate(v, u[:3])
np.correlate(u[:2], v, "same")

np.fft.fft(f(a)); np.fft.fft(f(a), 5, 0, "ortho"); np.fft.ifft(f(c), 2, 1); np.fft.fft(v, 0)
np.fft.ifft(f(v), norm="forward"); np.fft.rfft(f(a), axis=0); np.fft.rfft(a * 1j)
np.fft.rfft(f(a), n + 5, norm="forward"); np.fft.rfft(f(a)[m]); np.fft.irfft(f(a))
np.fft.irfft(f(a) * 1j, 9, 0, "ortho"); np.fft.irfft(f(a), n + 1); np.fft.hfft(f(a) + 1j, 5)
np.fft.ihfft(f(v), norm="ortho")
np.fft.fft2(f(c)); np.fft.ifft2(f(a), (2, 5)); np.fft.rfft2(f(c), axes=(2, 0)); np.fft.irfft2(f(c))
np.fft.fftn(f(c)); np.fft.ifftn(f(c), (3, -1), (0, 2)); np.fft.rfftn(f(c), norm="ortho")
np.fft.irfftn(f(c), (3, -1), (0, 1)); np.fft.fft(e); np.fft.fft(a, norm="other"); np.fft.fftshift(c)
np.fft.ifftshift(a, 0); np.fft.fftshift(a[m]); np.fft.irfft(a[:, :1])
"""

EXPRESSIONS = [
    *(f"np.{name}(a)" for name in UNARY_UFUNCS),
    *(f"np.{name}(a, v)" for name in BINARY_UFUNCS),
    *(
        f"np.{name}({arguments})"
        for name in REDUCTIONS
        for arguments in ("a", "c, 1, keepdims=True", "e, 0", "s")
    ),
    *(text for line in _OTHERS.splitlines() for text in line.split("; ") if text),
    *(("np.matvec(a, v)", "np.vecmat(i, c)") if hasattr(np, "matvec") else ()),
]

_SHAPES = {"a": (3, 4), "b": (3, 4), "c": (2, 3, 4), "d": (4, 4), "e": (0, 3), "u": 4, "v": 4}


def as_function(expression):
    """The function that an expression stands for, and the names of its inputs."""
    names = sorted(set(compile(expression, "", "eval").co_names) & set("abcdeijmnqsuv"))
    known = {"np": np, "special": special, "f": _tamed}
    return eval(f"lambda {', '.join(names)}: {expression}", known), names


def _tamed(x):
    x = np.nan_to_num(np.tanh(x))
    return x + np.cos(np.cumsum(np.ones_like(x)) ** 2).reshape(x.shape)


def inputs(draw, seed=0):
    """Values for every name, with `draw(rng, shape)` making the arrays."""
    rng = np.random.default_rng(seed)
    values = {name: draw(rng, shape) for name, shape in _SHAPES.items()}
    positions = {"i": rng.integers(-3, 3, 3), "j": rng.integers(-3, 3, (3, 4))}
    mask = rng.permutation(12).reshape(3, 4) < 7
    return {**values, **positions, "s": draw(rng, 1)[0], "m": mask, "n": 2, "q": 0.3}


def awkward(dtype):
    """Draws that have ties, zeros of both signs, halves, and the dtype's extremes."""
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        pool = [k for k in (0, 0, 1, 1, 2, 3, 5, -1, -2, -7, least, most) if k >= least]
    elif dtype.kind == "c":
        pool = [0, 1, 1j, -2 + 0.5j, 0.3 - 1j, 2.5]
    else:
        pool = [0.0, -0.0, 0.1, 0.5, 1, 1, -1, 1.5, 2.5, -2.5, -0.7, 8, np.nan, np.inf, -np.inf]
    return lambda rng, shape: rng.choice(np.array(pool, dtype), shape)


def smooth(rng, shape):
    """Draws at which no function has a kink."""
    return rng.uniform(0.1, 0.9, shape) * rng.choice([-1, 1, 1, 2], shape)
