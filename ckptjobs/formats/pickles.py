"""Pickles read without running any code, and written back under the names that they had.

Every class or function that a pickle names becomes an inert stand-in, unless the caller gives a builder for it.
A stand-in keeps what it was built from, so an `argparse.Namespace`, a numpy array or a trainer's own enum goes
through unchanged whether or not it is installed.
"""

import copyreg
import functools
import io
import pickle
import re
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from typing_extensions import Self

from ckptjobs.core import limits
from ckptjobs.core.errors import Refusal
from ckptjobs.formats.pickle_scan import PastLimit, with_checks
from ckptjobs.storage.sources import SourceFile

Builders = Mapping[tuple[str, str], Callable[..., object]]


class Foreign:
    """An object of a class that was not imported. The class itself stands for a name alone, such as `torch.float16`."""

    origin: ClassVar[tuple[str, str]] = ("", "")
    lookup: ClassVar[tuple[Any, ...] | None] = None
    """For a class inside another, the call of `getattr` that gives it."""
    args: tuple[Any, ...] = ()
    keywords: dict[str, Any] | None = None
    state: Any = None
    items: list[Any] | None = None
    entries: list[tuple[Any, Any]] | None = None
    maker: "Foreign | type[Foreign] | None" = None
    """What the pickle called to get this. None where it only allocated the class."""

    def __new__(cls, /, *args: Any, **keywords: Any) -> Self:
        self = object.__new__(cls)
        if args or keywords:
            if len(args) + len(keywords) > limits.CALL_ARGUMENTS:  # each call copies them, however short the pickle
                raise PastLimit(f"it builds an object from more than {limits.CALL_ARGUMENTS} arguments")
            self.args, self.keywords = args, keywords
        return self

    def __init__(self, *args: Any) -> None:
        self.maker = type(self)

    def __call__(self, *args: Any) -> "Foreign":
        result = Foreign(*args)
        result.maker = self
        return result

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def extend(self, items: list[Any]) -> None:
        self.items = self.items or []
        self.items += items

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries = self.entries or []
        self.entries.append((key, value))

    def __repr__(self) -> str:
        return ".".join(self.origin) + "(...)"


@functools.lru_cache(4 * limits.PICKLE_CLASSES)
def named(module: str, name: str) -> type[Foreign]:
    """The stand-in for a class, a function or a constant."""
    return type("Foreign", (Foreign,), {"origin": (module, name)})


_GETATTR = ("__builtin__", "getattr")


@functools.lru_cache(limits.PICKLE_CLASSES)
def _inner_class(outer: type[Foreign], name: str) -> type[Foreign]:
    origin = outer.origin[0], f"{outer.origin[1]}.{name}"
    return type("Foreign", (Foreign,), {"origin": origin, "lookup": (named(*_GETATTR), (outer, name))})


def instance(module: str, name: str, state: Any) -> Foreign:
    """An object that loads as an instance of the class with this state, which for most classes is their attributes."""
    made = object.__new__(named(module, name))
    made.state = state
    return made


def name_of(value: object) -> str:
    """The last name of a stand-in or of its class, such as `bfloat16` or `Namespace`. Empty for other values."""
    kind = value if isinstance(value, type) else type(value)
    return kind.origin[1] if issubclass(kind, Foreign) else ""


def attributes(value: object) -> dict[str, Any]:
    """A stand-in's attributes, slots included. Empty for other values."""
    state = value.state if isinstance(value, Foreign) else None
    if isinstance(state, tuple) and len(state) == 2:
        return {key: item for part in state if isinstance(part, dict) for key, item in part.items()}
    return state if isinstance(state, dict) else {}


_KEY_TOO_LARGE = f"it has a key, or an item of a set, that is made of more than {limits.KEY_VALUES} values"


class _NoKey(tuple[Any, ...]):
    """A tuple that is too large to hash. Hashing visits each shared part anew, and recurses in C without a check."""

    depth = 1

    def __hash__(self) -> int:
        raise PastLimit(_KEY_TOO_LARGE)


def _is_small(value: object) -> bool:
    """Whether it is quick to hash and to compare."""
    todo, room = [value], limits.KEY_VALUES
    while todo:
        part = todo.pop()
        if isinstance(part, tuple | frozenset):
            room -= len(part)
            if room < 0 or type(part) is _NoKey:
                return False
            todo += part
    return True


def _checked(value: tuple[Any, ...] | frozenset[Any]) -> object:
    if isinstance(value, frozenset):
        if not all(map(_is_small, value)):
            raise PastLimit(_KEY_TOO_LARGE)
        return value
    if _is_small(value):
        return value
    large = _NoKey(value)
    large.depth = 1 + max((part.depth for part in value if type(part) is _NoKey), default=0)
    if large.depth > limits.NESTING:
        raise PastLimit(f"its tuples nest more than {limits.NESTING} deep")
    return large


class Size(tuple[Any, ...]):
    """`torch.Size`."""

    __slots__ = ()

    def __hash__(self) -> int:
        if not _is_small(self):
            raise PastLimit(_KEY_TOO_LARGE)
        return super().__hash__()


def size(counts: tuple[Any, ...] | list[Any] = ()) -> Size:
    if not isinstance(counts, tuple | list):
        return Size()
    if len(counts) > limits.CALL_ARGUMENTS:
        raise PastLimit(f"it has a shape of more than {limits.CALL_ARGUMENTS} axes")
    return Size(counts)


class _Ordered(OrderedDict[Any, Any]):
    """Keeps its state, such as a state dict's `_metadata`, where that cannot hide a method."""

    state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _ordered(pairs: list[Any] | None = None) -> _Ordered:
    if not isinstance(pairs, list):
        return _Ordered()
    made = _Ordered(pairs)
    pairs.clear()  # a writer makes this list for the one call; used again and again, it would fill the memory
    return made


_PLAIN: Builders = {("collections", "OrderedDict"): _ordered, ("torch", "Size"): size}


class _Whole(io.BytesIO):
    """Shows the unpickler all bytes at once, so that it meets the opcodes that were checked.

    Reading frame by frame, it would skip the rest of a frame that ends inside an opcode.
    """

    def peek(self, _: int) -> bytes:
        return self.getvalue()[self.tell() :]


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, builders: Builders, persistent: Callable[[Any], object] | None) -> None:
        super().__init__(_Whole(data), encoding="utf-8")
        self._builders, self._persistent = {**_PLAIN, **builders}, persistent
        self._seen: set[tuple[str, str]] = set()

    def _count(self, module: str, name: str) -> None:
        self._seen.add((module, name))
        if len(self._seen) > limits.PICKLE_CLASSES:
            raise ValueError(f"it names more than {limits.PICKLE_CLASSES} classes")

    def _attribute(self, outer: Any, name: object) -> object:
        """Protocol 2 spells a class inside another, such as `ShardedTensor.ProcessGroupState`, as a call of `getattr`.

        It spells an enum's member so too. Only the name tells them apart, and either is written back as it was.
        """
        is_of_a_class = isinstance(outer, type) and issubclass(outer, Foreign) and not outer.lookup
        if not (is_of_a_class and isinstance(name, str) and re.fullmatch(r"_?[A-Z][a-z]\w{0,100}", name)):
            return named(*_GETATTR)(outer, name)
        self._count(outer.origin[0], f"{outer.origin[1]}.{name}")
        return _inner_class(outer, name)

    def find_class(self, module: str, name: str) -> Any:
        self._count(module, name)
        builder = self._attribute if (module, name) == _GETATTR else self._builders.get((module, name))
        if isinstance(builder, type) and "__setstate__" in vars(builder):
            return builder
        # A pickle can set attributes on a function that it names, so it gets a wrapper that has none to set.
        return builder.__call__ if builder else named(module, name)  # type: ignore[operator]

    def persistent_load(self, request: tuple[Any, ...]) -> object:
        """`with_checks` says what a request is."""
        if len(request) == 1:
            return _checked(request[0])
        if self._persistent is None:
            raise ValueError("it refers to data outside itself")
        return self._persistent(request[0])


def loads(
    data: bytes, file: SourceFile, builders: Builders | None = None, persistent: Callable[[Any], object] | None = None
) -> Any:
    try:
        data = with_checks(data)  # which frees the first copy, if the caller keeps none
        return _Unpickler(data, builders or {}, persistent).load()
    except (Refusal, OSError):
        raise
    except PastLimit as error:
        raise Refusal(file.path, f"its pickle is past a limit: {error}", "Use a file as a trainer saves it.") from None
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise file.damaged(f"its pickle is damaged ({type(error).__name__}: {str(error)[:200]})") from None


def _reduced(value: object) -> Any:
    if isinstance(value, Size):
        return named("torch", "Size"), (tuple(value),)
    if isinstance(value, _Ordered):
        return OrderedDict, (), value.state, None, iter(value.items())
    if isinstance(value, type) and issubclass(value, Foreign) and value.lookup:
        return value.lookup
    return NotImplemented


class _Pickler(pickle._Pickler):
    """The pickler written in Python, as only that one can write a name that it cannot import."""

    write: Callable[[bytes], object]
    memoize: Callable[[object], None]
    memo: dict[int, Any]
    dispatch: ClassVar = {**pickle._Pickler.dispatch, _NoKey: pickle._Pickler.dispatch[tuple]}

    def save_global(self, obj: Any, name: str | None = None) -> None:
        if not name_of(obj):
            return super().save_global(obj, name)  # type: ignore[misc,no-any-return]
        self.write(pickle.GLOBAL + "{}\n{}\n".format(*obj.origin).encode())
        return self.memoize(obj)

    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, Foreign):
            return _reduced(obj)
        call: tuple[Any, ...] = obj.maker, obj.args
        if obj.maker is None and obj.keywords:
            call = copyreg.__newobj_ex__, (type(obj), obj.args, obj.keywords)  # type: ignore[attr-defined]
        elif obj.maker is None:
            call = copyreg.__newobj__, (type(obj), *obj.args)  # type: ignore[attr-defined]
        return *call, obj.state, iter(obj.items) if obj.items else None, iter(obj.entries) if obj.entries else None


def dumps(tree: object, protocol: int, opcodes: Callable[[Any], bytes | None]) -> bytes:
    """`opcodes` may give the bytes that stand for a value, made with `fragment`."""

    class Pickler(_Pickler):
        def save(self, obj: Any, save_persistent_id: bool = True) -> None:
            if id(obj) in self.memo or (own := opcodes(obj)) is None:
                return super().save(obj, save_persistent_id)  # type: ignore[misc,no-any-return]
            self.write(own)
            return self.memoize(obj)

    buffer = io.BytesIO()
    Pickler(buffer, protocol).dump(tree)
    return buffer.getvalue()


def fragment(value: object, persistent: Callable[[Any], object]) -> bytes:
    """Opcodes that leave the value on the stack of any pickle. `persistent` may give an id to write for a part."""

    class Pickler(_Pickler):
        def persistent_id(self, obj: Any) -> Any:
            return persistent(obj)

    buffer = io.BytesIO()
    pickler = Pickler(buffer, 2)
    pickler.fast = True  # no memo, whose indices would belong to this pickle alone
    pickler.dump(value)
    return buffer.getvalue()[2:-1]


def text(value: str) -> bytes:
    """The fragment for a string."""
    data = value.encode()
    return pickle.BINUNICODE + len(data).to_bytes(4, "little") + data
