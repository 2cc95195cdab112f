"""Stand-ins for what can't be copied, or is too large to be worth it. Each reports its use."""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NoReturn

from scheduler.tracing import objects
from scheduler.tracing.captures import Captures
from scheduler.tracing.guards import Source
from scheduler.tracing.mutations import ABSENT, Restorer
from scheduler.tracing.object_tracer import ObjectTracer, refuse
from scheduler.tracing.scope import call_users, final_refusal
from scheduler.tracing.specialization import Hint
from scheduler.tracing.tracer import Tracer

if TYPE_CHECKING:
    from scheduler.tracing.traversal import ClosureTraversal

_SPECIAL_METHODS = """abs add array bool bytes call contains delattr delitem enter eq exit float ge
getitem gt index int invert iter le len lt matmul mul ne neg next or pow radd repr
reversed rmatmul rmul ror rpow rsub rtruediv setattr setitem str sub truediv""".split()


class Proxy:
    """An object that passes for a `cls`, and supports only the special methods that it is given.

    They are named without underscores. Any other use calls `fail`, which must raise.
    """

    __slots__ = ("_parts",)

    def __init__(
        self, cls: type, fail: Callable[[], NoReturn], **methods: Callable[..., Any]
    ) -> None:
        object.__setattr__(self, "_parts", (cls, fail, methods))

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__":
            return object.__getattribute__(self, "_parts")[0]
        return _method(self, "getattr")(name)

    def __hash__(self) -> int:
        return id(self)


def _method(proxy: Proxy, name: str) -> Any:
    _, fail, methods = object.__getattribute__(proxy, "_parts")
    return methods.get(name) or fail()


def _forward(name: str) -> Callable[..., Any]:
    return lambda self, /, *args, **kwargs: _method(self, name)(*args, **kwargs)


for _name in _SPECIAL_METHODS:
    setattr(Proxy, f"__{_name}__", _forward(_name))


class _TypeBuiltinMeta(type):
    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and type(args[0]) is Tracer:
            return args[0].python_class
        _refuse_objects(args, "show its type")
        is_proxy = len(args) == 1 and type(args[0]) is Proxy
        found = args[0].__class__ if is_proxy else type(*args, **kwargs)
        return cls if found is type else found

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, type)


class _TypeBuiltin(metaclass=_TypeBuiltinMeta):
    """The builtin `type`, answering for a stand-in as it would for the original."""


def builtins_for(captures: Captures) -> dict[str, Any]:
    """Replacements for the builtins that would tell a stand-in from the original."""

    def id_(value: Any) -> int:
        _refuse_objects([value], "show its id")
        if source := captures.stand_ins.get(id(value)):
            source.require_identity()
        return id(source.value if source else value)

    return {"callable": _is_callable, "hasattr": _has_attribute, "id": id_, "type": _TypeBuiltin}


def _refuse_objects(values: Iterable[Any], use: str) -> None:
    for value in values:
        if type(value) is ObjectTracer:
            refuse(value, use)


def _is_callable(value: Any) -> bool:
    _refuse_objects([value], "show its type")
    return callable(value)


def _has_attribute(value: Any, name: str) -> bool:
    if type(value) is Tracer:
        return hasattr(value.python_class, name)
    return bool(call_users(hasattr, value, name))


def untrackable(source: Source) -> Proxy:
    """A proxy for an object whose state is hidden. It can only be passed to an op."""
    return Proxy(type(source.value), partial(refuse_untrackable, source))


def refuse_untrackable(source: Source, line: str | None = None) -> NoReturn:
    cls = type(source.value)
    why = (
        f", which is a {cls.__name__}. Nothing shows when it changes, so later calls would repeat "
        "this one. Use it in a @scheduler.op, or pass what it gives as an argument."
    )
    if cls.__module__.startswith(("random", "numpy.random")):
        why = ". Its draws would be the same at every call. Write scheduler.random.normal(...)."
    raise final_refusal(f"A traced function can't use `{source.label}`{why}", line)


def by_attribute(source: Source, traversal: "ClosureTraversal") -> Proxy:
    """A proxy for a module, which captures each attribute as it is read."""
    value = source.value

    @cache
    def attribute(name: str) -> Any:
        found = getattr(value, name, ABSENT)
        child = source.child(found, "getattr({0}, *{1})", (name, ABSENT), f".{name}")
        given = traversal.stand_in(child)
        return getattr(value, name) if found is ABSENT else given

    fail = partial(traversal.specializer.retrace, Hint.ORIGINAL, source)
    return Proxy(type(value), fail, getattr=attribute)


def by_item(source: Source, traversal: "ClosureTraversal") -> Proxy:
    """A proxy for a large dict, list or set, whose guard tests only the keys that were used."""
    held = source.value
    fail = partial(traversal.specializer.retrace, Hint.COPY_WHOLE, source)

    def plain(key: Any) -> Any:
        if type(key) is Tracer:
            hash(key)  # This raises, so that the next attempt has the key as a constant.
        return key if objects.is_immutable(key) else fail()

    @cache
    def length() -> int:
        source.require("len({0}) == {1}", count := len(held))
        return count

    @cache
    def has(key: Any) -> bool:
        source.require("{1} in {0}" if (found := key in held) else "{1} not in {0}", key)
        return found

    @cache
    def item(key: Any) -> Any:
        if not (has(key) if isinstance(held, dict) else -len(held) <= key < len(held)):
            length()
        return traversal.stand_in(source.child(held[key], "{0}[{1}]", key, f"[{key!r}]"))

    def get(key: Any, default: Any = None) -> Any:
        return item(key) if has(plain(key)) else default

    return Proxy(
        type(held),
        fail,
        len=length,
        bool=lambda: length() > 0,
        contains=lambda key: has(plain(key)),
        getitem=lambda key: item(plain(key)),
        getattr=lambda name: get if name == "get" and isinstance(held, dict) else fail(),
    )


def by_call(source: Source, traversal: "ClosureTraversal") -> Proxy:
    """A proxy for a cached function or a weak reference, whose calls the guard repeats."""
    answers: dict[Any, Any] = {}

    def call(*args: Any, **kwargs: Any) -> Any:
        hash(key := (args, *kwargs.items()))  # A tracer raises, and is a constant next time.
        if key not in answers:
            given = Restorer(traversal.captures).restore((args, kwargs))
            label = f"({', '.join(map(repr, args))})" if objects.is_immutable(args) else "(...)"
            answer = source.value(*given[0], **given[1])
            child = source.child(answer, "{0}(*{1}[0], **{1}[1])", given, label)
            answers[key] = traversal.stand_in(child)
        return answers[key]

    return Proxy(type(source.value), partial(refuse_untrackable, source), call=call)
