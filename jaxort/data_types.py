"""ONNX's element types, for the code that runs a cached model without importing onnx."""

import enum

import jax
import jax.numpy as jnp
import numpy as np


class DataType(enum.IntEnum):
    """`onnx.TensorProto.DataType`. A member equals the `onnx_ir.DataType` of the same name."""

    UNDEFINED = 0
    FLOAT = 1
    UINT8 = 2
    INT8 = 3
    UINT16 = 4
    INT16 = 5
    INT32 = 6
    INT64 = 7
    STRING = 8
    BOOL = 9
    FLOAT16 = 10
    DOUBLE = 11
    UINT32 = 12
    UINT64 = 13
    COMPLEX64 = 14
    COMPLEX128 = 15
    BFLOAT16 = 16
    FLOAT8E4M3FN = 17
    FLOAT8E4M3FNUZ = 18
    FLOAT8E5M2 = 19
    FLOAT8E5M2FNUZ = 20
    UINT4 = 21
    INT4 = 22
    FLOAT4E2M1 = 23
    FLOAT8E8M0 = 24
    UINT2 = 25
    INT2 = 26
    FLOAT6E2M3 = 27
    FLOAT6E3M2 = 28

    @classmethod
    def from_numpy(cls, dtype: np.dtype) -> "DataType":
        if dtype.kind in "OSTU":
            return cls.STRING
        for data_type in list(cls)[1:]:
            if data_type.to_numpy() == dtype:
                return data_type
        raise TypeError(f"ONNX has no element type for the dtype {dtype}.")

    def to_numpy(self) -> np.dtype:
        if self is DataType.UNDEFINED:
            raise TypeError("The element type UNDEFINED has no NumPy dtype.")
        return jnp.dtype(_NUMPY_NAMES.get(self) or self.name.lower())

    def get_bit_width(self) -> int:
        """Returns the width in ONNX's packed storage, in which a type may be under a byte."""
        dtype = self.to_numpy()
        if self is DataType.STRING:
            raise TypeError("The element type STRING has no fixed width.")
        return 8 if self is DataType.BOOL else jax.dtypes.itemsize_bits(dtype)


# The types whose NumPy name is not their own name in lower case.
_NUMPY_NAMES = {
    DataType.FLOAT: "float32",
    DataType.STRING: "object",
    DataType.DOUBLE: "float64",
    DataType.FLOAT8E4M3FN: "float8_e4m3fn",
    DataType.FLOAT8E4M3FNUZ: "float8_e4m3fnuz",
    DataType.FLOAT8E5M2: "float8_e5m2",
    DataType.FLOAT8E5M2FNUZ: "float8_e5m2fnuz",
    DataType.FLOAT4E2M1: "float4_e2m1fn",
    DataType.FLOAT8E8M0: "float8_e8m0fnu",
    DataType.FLOAT6E2M3: "float6_e2m3fn",
    DataType.FLOAT6E3M2: "float6_e3m2fn",
}
