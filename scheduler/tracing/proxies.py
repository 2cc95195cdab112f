"""Stand-ins for what can't be copied, or is too large to be worth it. Each reports its use."""

from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NoReturn

from scheduler.tracing import holders
from scheduler.tracing.changes import restored
from scheduler.tracing.leaves import Mark
from scheduler.tracing.places import Place
from scheduler.tracing.scope import call_users, final_refusal
from scheduler.tracing.tracer import Tracer

if TYPE_CHECKING:
    from scheduler.tracing.captures import Captures

_ABSENT = object()

_SPECIAL_METHODS = """abs add array bool bytes call contains delattr delitem enter eq exit float ge
getitem gt index int invert iter le len lt matmul mul ne neg next or pow radd repr
reversed rmatmul rmul ror rpow rsub rtruediv setattr setitem str sub truediv""".split()


class Proxy:
    """It has the special methods that it is given, by their names without underscores.

    Any other use calls `fail`, which must raise.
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


class _TypeOfType(type):
    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and type(args[0]) is Tracer:
            return args[0].python_class
        is_proxy = len(args) == 1 and type(args[0]) is Proxy
        found = args[0].__class__ if is_proxy else type(*args, **kwargs)
        return cls if found is type else found

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, type)


class Type(metaclass=_TypeOfType):
    """The builtin `type`, answering for a stand-in as it would for the real value."""


def builtins_for(captures: "Captures") -> dict[str, Any]:
    """Those that would tell a stand-in from the real value."""

    def id_(value: Any) -> int:
        if place := captures.stands_for.get(id(value)):
            place.require_itself()
        return id(place.value if place else value)

    return {"hasattr": _has_attribute, "id": id_, "type": Type}


def _has_attribute(value: Any, name: str) -> bool:
    if type(value) is Tracer:
        return hasattr(value.python_class, name)
    return bool(call_users(hasattr, value, name))


def unwatchable(place: Place) -> Proxy:
    """It may be passed to an op, and no more."""
    return Proxy(type(place.value), partial(refuse_unwatchable, place))


def refuse_unwatchable(place: Place, source: str | None = None) -> NoReturn:
    cls = type(place.value)
    why = (
        f", which is a {cls.__name__}. Nothing shows when it changes, so later calls would repeat "
        "this one. Use it in a @scheduler.op, or pass what it gives as an argument."
    )
    if cls.__module__.startswith(("random", "numpy.random")):
        why = ". Its draws would be the same at every call. Write scheduler.random.normal(...)."
    raise final_refusal(f"A traced function can't use `{place.label}`{why}", source)


def by_attribute(place: Place, captures: "Captures") -> Proxy:
    """For a module."""
    value = place.value

    @cache
    def attribute(name: str) -> Any:
        found = getattr(value, name, _ABSENT)
        child = place.child(found, "getattr({0}, *{1})", (name, _ABSENT), f".{name}")
        given = captures.stand_in(child)
        return getattr(value, name) if found is _ABSENT else given

    return Proxy(type(value), partial(captures.leaves.retrace, Mark.REAL, place), getattr=attribute)


def by_item(place: Place, captures: "Captures") -> Proxy:
    """For a large dict, list or set, so that a guard costs no more than the look-ups did."""
    held = place.value
    fail = partial(captures.leaves.retrace, Mark.WHOLE, place)

    def plain(key: Any) -> Any:
        if type(key) is Tracer:
            hash(key)  # Which asks for its value.
        return key if holders.is_value(key) else fail()

    @cache
    def length() -> int:
        place.require("len({0}) == {1}", count := len(held))
        return count

    @cache
    def has(key: Any) -> bool:
        place.require("{1} in {0}" if (found := key in held) else "{1} not in {0}", key)
        return found

    @cache
    def item(key: Any) -> Any:
        if not (has(key) if isinstance(held, dict) else -len(held) <= key < len(held)):
            length()
        return captures.stand_in(place.child(held[key], "{0}[{1}]", key, f"[{key!r}]"))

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


def remembering(place: Place, captures: "Captures") -> Proxy:
    """For a cached function or a weak reference, which the guard calls again."""
    answers: dict[Any, Any] = {}

    def call(*args: Any, **kwargs: Any) -> Any:
        hash(key := (args, *kwargs.items()))  # Which asks for a tracer's value.
        if key not in answers:
            given = restored((args, kwargs), captures)
            label = f"({', '.join(map(repr, args))})" if holders.is_value(args) else "(...)"
            answer = place.value(*given[0], **given[1])
            answers[key] = captures.stand_in(
                place.child(answer, "{0}(*{1}[0], **{1}[1])", given, label)
            )
        return answers[key]

    return Proxy(type(place.value), partial(refuse_unwatchable, place), call=call)
