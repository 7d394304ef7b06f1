"""A pickle interpreter that builds only allowlisted values, in time and memory linear in the input size.

Overriding `pickle.Unpickler.find_class` is not enough: that unpickler allocates whatever a length or memo index asks
for, and passes unchecked state to NumPy and torch.
"""

import pickletools
import re
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

_LITERAL_OPCODE = re.compile(r"(SHORT_)?(BIN)?(INT|LONG|FLOAT|STRING|UNICODE|BYTES|BYTEARRAY)\d?")
_LITERAL_OPCODES = {opcode.name for opcode in pickletools.opcodes if _LITERAL_OPCODE.fullmatch(opcode.name)}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_EMPTY_CONTAINERS = {"EMPTY_LIST": list, "EMPTY_DICT": dict, "EMPTY_SET": set}


class ForbiddenGlobalError(ValueError):
    """The pickle names a class or function outside the allowlist."""


@dataclass(frozen=True)
class Constructor:
    """An allowlisted global that a pickle may call."""

    function: Callable[..., Any]


@dataclass(frozen=True)
class PendingObject:
    """An object that `build` creates from the state of the following BUILD opcode."""

    build: Callable[[Any], Any]


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _check_key(key: Any) -> Any:
    """Reject keys whose hash is slow or collides at will: nested tuples and integers beyond 64 bits."""
    parts = key if type(key) is tuple and len(key) <= 16 else (key,)
    for part in parts:
        is_scalar = part is None or isinstance(part, str | bytes | float | np.generic)
        require(is_scalar or (isinstance(part, int) and part.bit_length() <= 64), "unsupported dictionary key")
    return key


def _build_ordered_dict(pairs: Iterable[Any] = ()) -> OrderedDict[Any, Any]:
    require(type(pairs) in (list, tuple), "OrderedDict requires a list of pairs")
    return OrderedDict((_check_key(key), value) for key, value in pairs)


def _build_set(items: Iterable[Any] = ()) -> set[Any]:
    require(type(items) in (list, tuple), "set requires a list")
    return set(map(_check_key, items))


def _encode_bytes(data: str | bytes | bytearray = b"", _encoding: str = "latin1") -> bytes:
    """Python 2 strings, and bytes in protocol 2, arrive as Latin-1 text."""
    require(isinstance(data, str | bytes | bytearray), "expected bytes")
    return data.encode("latin1") if isinstance(data, str) else bytes(data)


def _build_dtype(code: str, *_flags: object) -> PendingObject:
    if not isinstance(code, str) or not re.fullmatch(r"[biufcSU]\d{1,6}", code):
        raise ForbiddenGlobalError("a NumPy dtype that is neither numeric nor text")
    return PendingObject(lambda state: np.dtype(code).newbyteorder(state[1]))


def _build_array(data: Any, dtype: Any, shape: Any, order: Any = "C") -> Any:
    require(isinstance(dtype, np.dtype) and type(shape) is tuple, "invalid NumPy array")
    return np.frombuffer(_encode_bytes(data), dtype).reshape(shape, order=order).copy(order="K")


def _restore_array(state: Any) -> Any:
    _version, shape, dtype, is_fortran, data = state
    return _build_array(data, dtype, shape, "F" if is_fortran is True else "C")


_PLAIN_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": _build_ordered_dict,
    "collections.Counter": lambda counts: Counter(dict.copy(counts)),
    "builtins.set": _build_set,
    "builtins.complex": lambda real, imaginary: complex(float.__float__(real), float.__float__(imaginary)),
    "builtins.bytes": _encode_bytes,
    "builtins.bytearray": lambda *arguments: bytearray(_encode_bytes(*arguments)),
    "_codecs.encode": _encode_bytes,
    "numpy.dtype": _build_dtype,
    "numpy.core.multiarray.scalar": lambda dtype, data: _build_array(data, dtype, ())[()],
    "numpy.core.multiarray._reconstruct": lambda *_: PendingObject(_restore_array),
    "numpy.core.numeric._frombuffer": _build_array,
}
PLAIN_GLOBALS: dict[str, Any] = {name: Constructor(function) for name, function in _PLAIN_CONSTRUCTORS.items()}
PLAIN_GLOBALS["numpy.ndarray"] = None  # only an argument of `_reconstruct`


def load_pickle(
    stream: Any, allowed_globals: Mapping[str, Any], load_persistent: Callable[[Any], Any] | None = None
) -> Any:
    """Read the next pickle from `stream`, whose `read(n)` must not allocate beyond the end of its data.

    Raises `ForbiddenGlobalError` for a global outside `allowed_globals`, and any other `Exception` for damage.
    """
    return _Interpreter(allowed_globals, load_persistent).run(stream)


class _Interpreter:
    def __init__(self, allowed_globals: Mapping[str, Any], load_persistent: Callable[[Any], Any] | None) -> None:
        self.allowed_globals, self.load_persistent = allowed_globals, load_persistent
        self.stack: list[Any] = []
        self.outer_stacks: list[list[Any]] = []
        self.memo: dict[int, Any] = {}
        self.pending_memo_indices: dict[int, int] = {}  # by the id of a PendingObject
        self.copied_count = 0  # elements passed to constructors; a memo reference is short, but its copy is not

    def run(self, stream: Any) -> Any:
        start = stream.tell()
        for opcode, argument, position in pickletools.genops(stream):
            require(self.copied_count <= 8 * ((position or 0) - start) + 65536, "the pickle expands too much")
            self._execute(opcode.name, argument)
        (result,) = self.stack
        return result

    def _execute(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        match opcode:
            case _ if opcode in _LITERAL_OPCODES:
                stack.append(argument)
            case "BINPUT" | "LONG_BINPUT" | "PUT" | "MEMOIZE":
                index = len(self.memo) if argument is None else _check_key(argument)
                self.memo[index] = stack[-1]
                if isinstance(stack[-1], PendingObject):
                    self.pending_memo_indices[id(stack[-1])] = index
            case "BINGET" | "LONG_BINGET" | "GET":
                stack.append(self.memo[argument])
            case "MARK":
                self.outer_stacks.append(stack)
                self.stack = []
            case "TUPLE" | "LIST":
                self.stack = self.outer_stacks.pop()
                self.stack.append(tuple(stack) if opcode == "TUPLE" else stack)
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._pop_values(int(opcode[-1]))))
            case "APPEND" | "APPENDS":
                values = self._pop_values(1 if opcode == "APPEND" else None)
                list.extend(self.stack[-1], values)
            case "SETITEM" | "SETITEMS" | "DICT":
                values = self._pop_values(2 if opcode == "SETITEM" else None)
                if opcode == "DICT":
                    self.stack.append({})
                require(isinstance(self.stack[-1], dict), "SETITEM requires a dictionary")
                for key, value in zip(values[::2], values[1::2], strict=True):
                    self.stack[-1][_check_key(key)] = value
            case "ADDITEMS":
                values = self._pop_values(None)
                set.update(self.stack[-1], _build_set(values))
            case "GLOBAL":
                stack.append(self._get_global(*argument.split(" ")))
            case "STACK_GLOBAL":
                stack.append(self._get_global(*self._pop_values(2)))
            case "REDUCE" | "NEWOBJ":
                constructor, arguments = self._pop_values(2)
                require(isinstance(constructor, Constructor) and type(arguments) is tuple, "invalid call")
                self._count_copies(arguments)
                stack.append(constructor.function(*arguments))
            case "BUILD":
                stack.append(self._apply_state(*self._pop_values(2)))
            case "BINPERSID" | "PERSID" if self.load_persistent:
                stack.append(self.load_persistent(stack.pop() if argument is None else argument))
            case _ if opcode in _CONSTANTS:
                stack.append(_CONSTANTS[opcode])
            case _ if opcode in _EMPTY_CONTAINERS:
                stack.append(_EMPTY_CONTAINERS[opcode]())
            case _:
                require(opcode in ("PROTO", "FRAME", "STOP"), f"unsupported pickle opcode {opcode}")

    def _pop_values(self, count: int | None) -> list[Any]:
        """Pop `count` values, or with None, all values since the last MARK."""
        if count is None:
            values, self.stack = self.stack, self.outer_stacks.pop()
            return values
        return [self.stack.pop() for _ in range(count)][::-1]

    def _get_global(self, module: Any, name: Any) -> Any:
        require(all(isinstance(part, str) and len(part) <= 200 for part in (module, name)), "invalid global")
        module = module.replace("__builtin__", "builtins").replace("numpy._core", "numpy.core")
        if f"{module}.{name}" not in self.allowed_globals:
            raise ForbiddenGlobalError(ascii(f"{module}.{name}"))
        return self.allowed_globals[f"{module}.{name}"]

    def _count_copies(self, values: tuple[Any, ...]) -> None:
        containers: Iterable[Sized] = (
            value for value in values if isinstance(value, str | bytes | bytearray | list | tuple | dict)
        )
        self.copied_count += len(values) + sum(map(len, containers))

    def _apply_state(self, target: Any, state: Any) -> Any:
        if isinstance(target, OrderedDict):
            # The module versions of a state_dict. Any other attribute could shadow a method.
            if isinstance(metadata := dict.get(state, "_metadata"), dict):
                vars(target)["_metadata"] = metadata
            return target
        if not isinstance(target, PendingObject):
            return target  # its constructor has built it; the state of an old Parameter is only gradient and flags
        if type(state) is tuple:
            self._count_copies(state)
        result = target.build(state)
        if (index := self.pending_memo_indices.pop(id(target), None)) is not None:
            self.memo[index] = result
        return result
