"""Element types under torch's and safetensors' names, without importing either."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_EXPONENTS = {"float64": 0x7FF << 52, "float32": 0xFF << 23, "bfloat16": 0x7F80, "float16": 0x7C00}
_EXPONENTS |= {"float8_e5m2": 0x7C, "float8_e4m3fn": 0x7F, "float8_e8m0fnu": 0xFF}


@dataclass(frozen=True, eq=False)
class DType:
    name: str
    """torch's name, without `torch.`."""
    size: int
    code: str | None
    """safetensors' name, if it has one."""
    storage: str | None = None
    """The storage class that `torch.save` names. Newer dtypes have none."""

    def __str__(self) -> str:
        return self.name

    @property
    def floating(self) -> bool:
        return "float" in self.name

    @cached_property
    def non_finite(self) -> tuple[int, int] | None:
        """A mask, and what it leaves of the bits of every NaN or infinity and of no number."""
        if self.name.endswith("fnuz"):
            return 0xFF, 0x80
        mask = _EXPONENTS.get(self.name)
        return (mask, mask) if mask else None

    @cached_property
    def raw(self) -> np.dtype[Any]:
        """The numpy type that carries the bits. Copies use it, so that no NaN is ever normalised."""
        return np.dtype(f"u{self.size}" if self.size <= 8 else f"V{self.size}")

    @cached_property
    def numeric(self) -> np.dtype[Any]:
        """The numpy type that gives the bits their values."""
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, self.name, self.name))


_ALL = (
    DType("bool", 1, "BOOL", "BoolStorage"),
    DType("uint8", 1, "U8", "ByteStorage"),
    DType("int8", 1, "I8", "CharStorage"),
    DType("int16", 2, "I16", "ShortStorage"),
    DType("int32", 4, "I32", "IntStorage"),
    DType("int64", 8, "I64", "LongStorage"),
    DType("uint16", 2, "U16"),
    DType("uint32", 4, "U32"),
    DType("uint64", 8, "U64"),
    DType("float16", 2, "F16", "HalfStorage"),
    DType("bfloat16", 2, "BF16", "BFloat16Storage"),
    DType("float32", 4, "F32", "FloatStorage"),
    DType("float64", 8, "F64", "DoubleStorage"),
    DType("complex64", 8, "C64", "ComplexFloatStorage"),
    DType("complex128", 16, None, "ComplexDoubleStorage"),
    DType("float8_e4m3fn", 1, "F8_E4M3"),
    DType("float8_e5m2", 1, "F8_E5M2"),
    DType("float8_e4m3fnuz", 1, "F8_E4M3FNUZ"),
    DType("float8_e5m2fnuz", 1, "F8_E5M2FNUZ"),
    DType("float8_e8m0fnu", 1, "F8_E8M0"),
)
BY_NAME = {dtype.name: dtype for dtype in _ALL}
BY_CODE = {dtype.code: dtype for dtype in _ALL if dtype.code}
BY_STORAGE = {dtype.storage: dtype for dtype in _ALL if dtype.storage}

UINT8, INT8, INT32, INT64 = BY_NAME["uint8"], BY_NAME["int8"], BY_NAME["int32"], BY_NAME["int64"]
FLOAT16, BFLOAT16, FLOAT32 = BY_NAME["float16"], BY_NAME["bfloat16"], BY_NAME["float32"]
FLOAT8 = BY_NAME["float8_e4m3fn"]
FLOAT64 = BY_NAME["float64"]
