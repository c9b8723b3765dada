"""A convolution whose derivatives run in the CPU's convolution kernel. XLA's own are slow.

The sum of `y * convolve(x, w)` is linear in each of `x`, `w` and `y`. One primitive computes its
gradient with respect to any of the three from the other two, so it is closed under transposition.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxort.kernels.backends import KernelConfig
from jaxort.kernels.convolution import reference
from jaxort.kernels.epilogue import IDENTITY
from jaxort.kernels.kernel import CONTRACTIONS, Kernel
from jaxort.kernels.window import Window

_X, _W, _Y = range(3)

type _Convolve = Callable[[Array, Array, Window], Array]


@dataclasses.dataclass(frozen=True)
class _Form:
    """`shapes` are those of `x`, of `w` as [*window, inputs, outputs], and of `y`."""

    kernel: Kernel
    config: KernelConfig
    window: Window
    shapes: tuple[tuple[int, ...], ...]

    def get_type(self, role: int) -> jax.core.ShapedArray:
        return jax.core.ShapedArray(self.shapes[role], jnp.dtype(jnp.float32))


def convolve(kernel: Kernel, config: KernelConfig, x: Array, w: Array, window: Window) -> Array:
    """Convolves float32 arrays in one group. `w` is [*window, inputs, outputs]."""
    shapes = x.shape, w.shape, (*window.get_output_shape(x.shape), w.shape[-1])
    return _gradient_p.bind(x, w, form=_Form(kernel, config, window, shapes), role=_Y)


def _to_oihw(w: Array) -> Array:
    return jnp.moveaxis(w, (-1, -2), (0, 1))


def _compute_with_lax(a: Array, b: Array, *, form: _Form, role: int) -> Array:
    def run_reference(x: Array, w: Array) -> Array:
        return reference.compute_convolution(
            form.config.precision, x, _to_oihw(w), None, IDENTITY, window=form.window, groups=1
        )

    if role == _Y:
        return run_reference(a, b)
    linear = (lambda x: run_reference(x, a)) if role == _X else functools.partial(run_reference, a)
    return jax.linear_transpose(linear, form.get_type(role))(b)[0]


def _compute_with_kernel(a: Array, b: Array, *, form: _Form, role: int) -> Array:
    def run_kernel(x: Array, w: Array, window: Window) -> Array:
        return form.kernel(form.config, x, _to_oihw(w), None, IDENTITY, window=window, groups=1)

    if role == _Y:
        return run_kernel(a, b, form.window)
    if role == _X:
        return _compute_input_gradient(run_kernel, form, a, b)
    position_count = math.prod(b.shape[:-1])
    patches = form.window.extract_patches(a, 0).reshape(position_count, -1)
    transposed = run_kernel(b.reshape(position_count, -1).T, patches, Window())
    return transposed.T.reshape(form.shapes[_W])


def _compute_input_gradient(run_kernel: _Convolve, form: _Form, w: Array, y: Array) -> Array:
    window, rank = form.window, len(form.window.shape)
    pairs = zip(window.spans, window.padding, strict=True)
    padding = tuple((span - 1 - low, span - 1 - high) for span, (low, high) in pairs)
    if set(window.strides) == {1} and min(map(min, padding)) >= 0:
        flipped = lax.rev(w, range(rank)).swapaxes(-1, -2)
        return run_kernel(y, flipped, dataclasses.replace(window, padding=padding))
    # Convolving a dilated `y` would mostly multiply zeros.
    patches = run_kernel(y, w.reshape(-1, w.shape[-1]).T, Window())
    return jax.linear_transpose(lambda x: window.extract_patches(x, 0), form.get_type(_X))(patches)[
        0
    ]


def _transpose_gradient(
    cotangent: Array, a: Array, b: Array, *, form: _Form, role: int
) -> list[Array | None]:
    roles = [each for each in (_X, _W, _Y) if each != role]
    known = {role: ad.instantiate_zeros(cotangent), **dict(zip(roles, (a, b), strict=True))}
    del known[target := roles[ad.is_undefined_primal(b)]]
    result = _gradient_p.bind(*(known[each] for each in sorted(known)), form=form, role=target)
    return [result if each == target else None for each in roles]


def _batch_gradient(
    operands: Sequence[Array], axes: Sequence[int | None], *, form: _Form, role: int
) -> tuple[Array, int]:
    return jax.vmap(functools.partial(_compute_with_lax, form=form, role=role), tuple(axes))(
        *operands
    ), 0


_gradient_p = Primitive("convolution_gradient")
_gradient_p.def_impl(_compute_with_kernel)
_gradient_p.def_abstract_eval(lambda a, b, *, form, role: form.get_type(role))
ad.defjvp(
    _gradient_p,
    lambda tangent, a, b, **parameters: _gradient_p.bind(tangent, b, **parameters),
    lambda tangent, a, b, **parameters: _gradient_p.bind(a, tangent, **parameters),
)
ad.primitive_transposes[_gradient_p] = _transpose_gradient
batching.primitive_batchers[_gradient_p] = _batch_gradient
mlir.register_lowering(_gradient_p, mlir.lower_fun(_compute_with_lax, multiple_results=False))
mlir.register_lowering(
    _gradient_p, mlir.lower_fun(_compute_with_kernel, multiple_results=False), platform="cpu"
)
CONTRACTIONS.add(_gradient_p)
