"""Operators that decode a file format, each using an optional dependency."""

import importlib
import io
import math
from collections.abc import Sequence
from types import ModuleType

import numpy as np

from jaxort.ops.common import HostArray, get_numpy_dtype, select_option
from jaxort.ops.registry import op


def _import_optional(name: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        raise NotImplementedError(
            f"the operator requires jaxort's extra {extra!r} to be installed"
        ) from None


@op("ImageDecoder", host_only=True)
def image_decoder(stream: HostArray, *, pixel_format: str = "RGB") -> HostArray:
    mode = select_option(
        "pixel_format", pixel_format, {"RGB": "RGB", "BGR": "RGB", "Grayscale": "L"}
    )
    formats = ["BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP"]  # As ONNX specifies.
    with _import_optional("PIL.Image", "images").open(
        io.BytesIO(stream.tobytes()), "r", formats
    ) as image:
        pixels = np.atleast_3d(image.convert(mode))
    return pixels[..., ::-1] if pixel_format == "BGR" else pixels


# The formats that the gguf package lacks, with the element count and the record dtype of a block.
# Each block holds one scale and its codes.
_BLOCK_FORMATS = {
    "gguf:q8_1": (32, np.dtype([("scale", "<f2"), ("sum", "<f2"), ("codes", "i1", 32)])),
    "gguf:q8_k": (256, np.dtype([("scale", "<f4"), ("codes", "i1", 256), ("sums", "<i2", 16)])),
    "gguf:q1_0": (128, np.dtype([("scale", "<f2"), ("codes", "u1", 16)])),
    "gguf:q2_0": (64, np.dtype([("scale", "<f2"), ("codes", "u1", 16)])),
}


@op("DequantizePacked", host_only=True)
def dequantize_packed(
    x: HostArray,
    *,
    format: str,  # noqa: A002
    output_dtype: int = 1,
    shape: Sequence[int],
) -> HostArray:
    x = np.ascontiguousarray(x)
    if format in _BLOCK_FORMATS:
        block_length, block_dtype = _BLOCK_FORMATS[format]
        blocks = x.view(block_dtype)
        codes, bits = blocks["codes"], 8 * block_dtype["codes"].itemsize // block_length
        if bits < 8:
            codes = (codes[..., None] >> np.arange(0, 8, bits) & 2**bits - 1) * (3 - bits) - 1
        y = codes.reshape(-1, block_length).astype(np.float32) * blocks["scale"][:, None]
    else:
        gguf = _import_optional("gguf", "gguf")
        quantization_type = select_option(
            "format", format, {f"gguf:{k.name.lower()}": k for k in gguf.GGMLQuantizationType}
        )
        block_length, block_bytes = gguf.GGML_QUANT_SIZES[quantization_type]
        y = gguf.dequantize(x.reshape(-1, block_bytes), quantization_type) if x.size else x
    if shape[-1] % block_length or y.size != math.prod(shape):
        raise ValueError(
            f"{y.size} elements in blocks of {block_length} do not match shape {list(shape)}"
        )
    return y.reshape(shape).astype(get_numpy_dtype(output_dtype))
