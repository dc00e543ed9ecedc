"""A look at a pickle's opcodes before Python's unpickler gets them, which trusts every length and hashes any key.

One regular expression steps over the common opcodes, so a DCP index of a million chunks costs no Python loop.
"""

import functools
import io
import pickle
import pickletools
import re
from collections.abc import Iterator

from ckptjobs.core import limits


class CutShort(ValueError):
    """The data ends before the pickle does."""


class PastLimit(ValueError):
    """The pickle may be sound, but no checkpoint needs what it asks for."""


_COUNTED = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_OPCODES = {ord(op.code): op for op in pickletools.opcodes}
_NEVER_SAVED = {"DUP", "PUT", "PERSID", "EXT1", "EXT2", "EXT4", "NEXT_BUFFER", "READONLY_BUFFER"}
_MAKE_A_KEY = {"TUPLE", "TUPLE1", "TUPLE2", "TUPLE3", "FROZENSET"}
_STEPPED_THROUGH = {*_NEVER_SAVED, *_MAKE_A_KEY, "BINPERSID", "STOP", "LONG_BINPUT", "FRAME"}

_SMALL_INT = rb"(?:K.|M..|J....)"
_SMALL_PUT = rb"r..\0\0"
_SHAPE = rb"(?:%(int)s(?:\x85|%(int)s(?:\x86|%(int)s\x87))|\(%(int)s{4,16}t)" % {b"int": _SMALL_INT}
_SHAPE_AS_ARGUMENT = rb"%s(?:(?:\x94|q.|%s)?\x85)?" % (_SHAPE, _SMALL_PUT)
"""A few integers in a tuple, perhaps in another: nearly all the tuples of a DCP index, and never too large."""


@functools.cache
def _harmless_run() -> re.Pattern[bytes]:
    by_size: dict[int, bytes] = {}
    for code, op in _OPCODES.items():
        size = op.arg.n if op.arg else 0
        if size >= 0 and op.name not in _STEPPED_THROUGH:
            by_size[size] = by_size.get(size, b"") + re.escape(bytes([code]))
    fixed_size = [b"[%s].{%d}" % (codes, size) for size, codes in sorted(by_size.items())]
    # Opcodes without an argument come in long runs. MARK may begin a shape, so it is left to the later choices.
    bare = b"[%s]+" % by_size[0].replace(re.escape(pickle.MARK), b"")
    short_text = b"\x8c(?:%s)" % b"|".join(b"%s.{%d}" % (re.escape(bytes([size])), size) for size in range(80))
    harmless = b"|".join([b"h.", b"j....", bare, _SHAPE_AS_ARGUMENT, *fixed_size, _SMALL_PUT, short_text])
    return re.compile(b"(?:%s){0,1000}" % harmless, re.DOTALL)  # bounded, as `re` keeps a frame for each repeat


def _after_argument(op: pickletools.OpcodeInfo, data: bytes, position: int) -> int:
    """Refuses lengths and memo indices that would make the unpickler allocate gigabytes."""
    if op.arg is None:
        return position
    if op.arg.n == pickletools.UP_TO_NEWLINE:
        for _ in range(2 if op.name in ("GLOBAL", "INST") else 1):
            position = data.find(b"\n", position) + 1 or len(data)
        return position
    width = _COUNTED.get(op.arg.n, op.arg.n)
    number = int.from_bytes(data[position : position + width], "little")
    position += width
    if op.name == "LONG_BINPUT" and number > position:
        raise ValueError(f"memo index {number} is larger than the pickle")
    if op.name == "LONG4" and number > limits.INTEGER_BYTES:
        raise PastLimit(f"it holds an integer of more than {limits.INTEGER_BYTES} bytes")
    if op.name == "FRAME" and position + number > len(data):
        raise CutShort("it ends too soon")
    return position + number if op.arg.n in _COUNTED else position


def _steps(data: bytes, position: int) -> Iterator[tuple[str, int]]:
    """The name and the end of each opcode that is not plainly harmless, up to STOP."""
    skip = _harmless_run().match
    while position < len(data):
        run = skip(data, position)
        position = run.end() if run else position
        if position == len(data):
            break
        op = _OPCODES.get(data[position])
        if op is None or op.name in _NEVER_SAVED:
            raise ValueError(f"byte {position} is no opcode that a checkpoint uses")
        position = _after_argument(op, data, position + 1)
        yield op.name, position
        if op.name == "STOP":
            return
    raise CutShort("it ends too soon")


def end_of(data: bytes, position: int = 0) -> int:
    """Where the pickle that begins at `position` ends."""
    return max(end for _, end in _steps(data, position))


def with_checks(data: bytes) -> bytes:
    """The same pickle, but it hands each tuple or frozenset that may be large to `persistent_load`, as `(value,)`.

    That is the only call back which the unpickler in C offers. A real persistent id arrives as `(id, None)`.
    """
    view, checked, copied = memoryview(data), io.BytesIO(), 0
    for name, end in _steps(data, 0):
        if name in _MAKE_A_KEY:
            checked.writelines((view[copied:end], pickle.TUPLE1, pickle.BINPERSID))
            copied = end
        elif name == "BINPERSID":
            checked.writelines((view[copied : end - 1], pickle.NONE, pickle.TUPLE2, pickle.BINPERSID))
            copied = end
    checked.write(view[copied:])
    return checked.getvalue()
