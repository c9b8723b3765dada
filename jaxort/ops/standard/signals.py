"""Fourier transforms, window functions and mel filter banks."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxort.ops.common import HostArray, get_numpy_dtype, normalize_axis, widen_to_float32
from jaxort.ops.registry import op


def _unpack_complex(pairs: jax.Array) -> jax.Array:
    """Returns a real or complex array, from a last axis that is [real] or [real, imaginary]."""
    if pairs.shape[-1] not in (1, 2):
        raise ValueError("the last axis must have size 1 (real) or 2 (real and imaginary)")
    x = widen_to_float32(pairs)
    return lax.complex(x[..., 0], x[..., 1]) if x.shape[-1] == 2 else x[..., 0]


def _compute_fft(x: jax.Array, n: int | None, axis: int) -> jax.Array:
    """Returns the full spectrum. For a real `x`, it is exactly conjugate-symmetric."""
    if jnp.iscomplexobj(x):
        return jnp.fft.fft(x, n, axis)
    half, length = jnp.fft.rfft(x, n, axis), n or x.shape[axis]
    mirrored = jnp.flip(lax.slice_in_dim(half, 1, (length + 1) // 2, axis=axis), axis)
    return jnp.concatenate([half, mirrored.conj()], axis)


@op("DFT", since=20, host=["length", "axis"])
def dft(
    signal: jax.Array,
    length: HostArray | None = None,
    axis: HostArray | None = None,
    *,
    inverse: bool = False,
    onesided: bool = False,
) -> jax.Array:
    transform_axis = normalize_axis(-2 if axis is None else int(axis.item()), signal.ndim)
    transforms = (_compute_fft, jnp.fft.rfft), (jnp.fft.ifft, jnp.fft.irfft)
    n = None if length is None else int(length.item())
    y = transforms[bool(inverse)][bool(onesided)](_unpack_complex(signal), n, transform_axis)
    return jnp.stack([y] if inverse and onesided else [y.real, y.imag], -1).astype(signal.dtype)


@op("DFT", host=["length"])
def dft_17(
    signal: jax.Array,
    length: HostArray | None = None,
    *,
    axis: int = 1,
    inverse: bool = False,
    onesided: bool = False,
) -> jax.Array:
    return dft(signal, length, np.array(axis), inverse=inverse, onesided=onesided)


@op("STFT", host=["frame_step", "frame_length"])
def stft(
    signal: jax.Array,
    frame_step: HostArray,
    window: jax.Array | None = None,
    frame_length: HostArray | None = None,
    *,
    onesided: bool = True,
) -> jax.Array:
    x = _unpack_complex(signal if signal.ndim == 3 else signal[..., None])
    step, (_, sample_count) = int(frame_step.item()), x.shape
    default_length = sample_count if window is None else window.shape[0]
    length = int(default_length if frame_length is None else frame_length.item())
    if step < 1 or not 0 < length <= sample_count:
        raise ValueError(
            f"frame_length {length} and frame_step {step} are invalid for {sample_count} samples"
        )
    starts = step * jnp.arange((sample_count - length) // step + 1)
    frames = jnp.take(x, starts[:, None] + jnp.arange(length)[None], axis=1, mode="clip")
    if window is not None:
        frames *= widen_to_float32(window)[None, None]
    y = jnp.fft.rfft(frames) if onesided else jnp.fft.fft(frames)
    # Vocoders compute the phase from `atan(imag / real)` and the sign of `imag`, and so rely on
    # rounding noise. An offset far below that noise gives a negative real bin the phase pi, and
    # avoids 0 / 0.
    epsilon = abs(frames).max(axis=-1, keepdims=True) * jnp.finfo(x.dtype).eps ** 2
    return jnp.stack([y.real, y.imag + epsilon], axis=-1).astype(signal.dtype)


def _make_cosine_window(
    coefficients: Sequence[float],
    size: HostArray,
    *,
    output_datatype: int = 1,
    periodic: bool = True,
) -> HostArray:
    count = int(size.item())
    angles = 2 * np.pi * np.arange(count) / max(count - (not periodic), 1)
    window = sum(coefficient * np.cos(i * angles) for i, coefficient in enumerate(coefficients))
    return np.asarray(window).astype(get_numpy_dtype(output_datatype))


_window_op = functools.partial(op, host=["size"], numpy=True, unbounded_output=True)
_window_op("BlackmanWindow")(functools.partial(_make_cosine_window, (0.42, -0.5, 0.08)))
_window_op("HammingWindow")(functools.partial(_make_cosine_window, (25 / 46, -21 / 46)))
_window_op("HannWindow")(functools.partial(_make_cosine_window, (0.5, -0.5)))


@_window_op("HammingWindow", since=29)
def hamming_window(
    size: HostArray,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    output_datatype: int = 1,
    periodic: bool = True,
) -> HostArray:
    return _make_cosine_window(
        (alpha, -beta), size, output_datatype=output_datatype, periodic=periodic
    )


@op(
    "MelWeightMatrix",
    host=["num_mel_bins", "dft_length", "sample_rate", "lower_edge_hertz", "upper_edge_hertz"],
    numpy=True,
    unbounded_output=True,
)
def mel_weight_matrix(
    num_mel_bins: HostArray,
    dft_length: HostArray,
    sample_rate: HostArray,
    lower_edge_hertz: HostArray,
    upper_edge_hertz: HostArray,
    *,
    output_datatype: int = 1,
) -> HostArray:
    """Returns triangular filters whose vertices are integer bins, evenly spaced in mels."""
    band_count, length, rate = (int(x.item()) for x in (num_mel_bins, dft_length, sample_rate))
    edges = np.array([float(lower_edge_hertz.item()), float(upper_edge_hertz.item())])
    min_mel, max_mel = np.log1p(edges / 700)
    mels = np.linspace(min_mel, max_mel, band_count + 2, endpoint=False)
    vertices = (length + 1) * 700 * np.expm1(mels) // rate
    left, peak, right = vertices[:-2], vertices[1:-1], vertices[2:]
    bins = np.arange(length // 2 + 1)[:, None]
    rising, falling = (bins - left) / (peak - left).clip(1), (right - bins) / (right - peak).clip(1)
    slopes = np.where(bins < peak, rising, falling)
    return np.where(bins == peak, 1, slopes.clip(0)).astype(get_numpy_dtype(output_datatype))
