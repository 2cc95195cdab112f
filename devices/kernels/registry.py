"""Every op by name. A family's module is imported when an op is first looked for in it."""

import importlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from devices.dtypes import DType
from devices.kernels.refusals import refusal_of
from devices.kernels.schema import Op, Trait

F = TypeVar("F", bound=Callable[..., Any])

# Searched in this order, so the families of ordinary networks come first.
FAMILIES = (
    "constants",
    "variables",
    "unary",
    "binary",
    "activations",
    "matmul",
    "einsum",
    "shapes",
    "joining",
    "normalization",
    "logic",
    "slicing",
    "reductions",
    "conv",
    "batch_norm",
    "padding",
    "pooling",
    "max_pool_grad",
    "resize",
    "indexing",
    "segments",
    "searching",
    "blocks",
    "variable_parts",
    "lists",
    "list_conversions",
    "optionals",
    "tensor_arrays",
    "stacks",
    "training",
    "random",
    "debugging",
    "stateless_random",
    "diagonals",
    "bins",
    "bits",
    "special",
    "strings",
    "tokens",
    "hashing",
    "patterns",
    "tables",
    "vocabularies",
    "formatting",
    "decoding",
    "unicode",
    "scripts",
    "sparse",
    "sparse_products",
    "ragged",
    "crosses",
    "sparse_math",
    "sets",
    "ragged_variants",
    "sampling",
    "random_gamma",
    "generators",
    "counts",
    "statistics",
    "spectral",
    "audio",
    "suppression",
    "warping",
    "resampling",
    "patches",
    "quantization",
    "quantized_types",
    "quantized_layers",
    "fused",
    "linalg",
    "matrix_functions",
    "ctc",
    "boxes",
    "edit_distance",
    "colors",
    "recurrent",
    "images",
    "xla",
    "text.normalizing",
    "text.splitting",
    "text.wordpiece",
    "text.fast_wordpiece",
    "text.fast_normalizing",
    "text.sentencepiece",
    "text.fast_sentencepiece",
    "text.sequences",
)

_modules = [f"devices.kernels.{family}" for family in FAMILIES]
_ops: dict[str, Op] = {}


def kernel(
    name: str,
    /,
    *traits: Trait,
    outputs: str = "output",
    stateful: bool = False,
    elementwise: bool = False,
    shaped_by: str | None = None,
    run: Callable[..., Any] | None = None,
    prepare: Callable[..., Callable[[Any], Any] | None] | None = None,
    gpu: Iterable[DType] = (),
    on_host: str = "",
    **allowed: Iterable[DType],
) -> Callable[[F], F]:
    """Declare the decorated function as the op `name`. `schema` says how its signature is read.

    traits:      what passes may assume of it; see `Trait`.
    outputs:     TensorFlow's names for the outputs, with spaces between.
    stateful:    it reads or changes state, or must run for its effect: never folded or merged.
    elementwise: its one output is an array, and its cost is proportional to that array's size.
    shaped_by:   the inputs whose values, with all the inputs' shapes, decide the outputs' shapes:
                 "" for none, as `elementwise` implies. Without it, only a run can tell them.
    run:         what to call in the function's place, such as a ufunc. If the op is elementwise,
                 this must broadcast its inputs as a ufunc does.
    prepare:     given the attrs, and all inputs but the first if they are constants, a quicker
                 function of the first alone; or None, if they don't suit it.
    gpu:         a GPU can run it on inputs of these dtypes, if CuPy has them. The kernel then gets
                 CuPy arrays, unless `devices.gpu.kernels` has one in its place.
    on_host:     the inputs that it reads in host memory there, besides those in `shaped_by`.
    allowed:     for each type attr, the dtypes that it may be.

    A kernel never writes to an input, and may return an input or a view of one.
    """

    def declare(function: F) -> F:
        assert name not in _ops, f"{name} is declared twice"
        sets = {attr: frozenset(dtypes) for attr, dtypes in allowed.items()}
        names = tuple(outputs.split())
        shaping = tuple((shaped_by or "").split()) if elementwise or shaped_by is not None else None
        on_gpu = frozenset(gpu), (*(shaping or ()), *on_host.split())
        options = stateful, elementwise, shaping, *on_gpu, frozenset(traits), prepare
        _ops[name] = Op(name, function, run or function, names, sets, *options)
        return function

    return declare


def add_families(*modules: str) -> None:
    """Search these modules too: those of a higher package that declare ops."""
    _modules.extend(modules)


def find_op(name: str) -> Op | None:
    if name not in _ops and refusal_of(name) is None:
        for module in _modules:
            importlib.import_module(module)
            if name in _ops:
                break
    return _ops.get(name)


def all_ops() -> Mapping[str, Op]:
    for module in _modules:
        importlib.import_module(module)
    return dict(_ops)
