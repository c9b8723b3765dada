"""Compares each target's machine code with Pallas's interpreter."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import pallas as pl

from jaxort import pallas_cpu
from jaxort.pallas_cpu.codegen import targets
from jaxort.pallas_cpu.lowering import program
from tests import emulators, models

EDGE_VALUES = [
    np.nan,
    np.inf,
    -np.inf,
    0.0,
    0.5,
    -0.5,
    1.5,
    2.5,
    127.5,
    -128.5,
    255.5,
    3e9,
    -3e9,
    7e4,
]


def make_spec(shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def make_all_pairs(values, dtype):
    return [x.ravel().astype(dtype) for x in np.meshgrid(values, values)]


@parameterized.named_parameters(emulators.TARGETS)
class InterpreterComparisonTest(parameterized.TestCase):
    def assert_matches_interpreter(
        self, target, kernel, out_shape, *operands, tolerance=0, **options
    ):
        actual = emulators.get_pallas_call(target)(kernel, out_shape, **options)(*operands)
        expected = emulators.make_interpreted_call(kernel, out_shape, **options)(*operands)
        for index, (x, y) in enumerate(zip(*map(jax.tree.leaves, (actual, expected)), strict=True)):
            x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
            np.testing.assert_allclose(x, y, tolerance, tolerance, err_msg=f"result {index}")

    def check_elementwise(self, target, function, *operands, **options):
        """Uses blocks of 24 elements, to cover partial vectors and a ragged last block."""

        def run_kernel(*refs):
            results = function(*(ref[...] for ref in refs[: len(operands)]))
            for ref, result in zip(refs[len(operands) :], results, strict=True):
                ref[...] = result

        shapes, spec = jax.eval_shape(function, *operands), pl.BlockSpec((24,), lambda i: (i,))
        specs = {"in_specs": [spec] * len(operands), "out_specs": [spec] * len(shapes)}
        self.assert_matches_interpreter(
            target,
            run_kernel,
            shapes,
            *operands,
            grid=(pl.cdiv(len(operands[0]), 24),),
            **specs,
            **options,
        )

    def test_float_arithmetic_propagates_nan(self, target):
        def compute_results(x, y):
            return [
                *(f(x, y) for f in (lax.add, lax.sub, lax.mul, lax.div, lax.min, lax.max)),
                *(f(x, y) for f in (lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge)),
                *(
                    f(x)
                    for f in (lax.neg, lax.abs, lax.sqrt, lax.floor, lax.ceil, lax.round, jnp.rint)
                ),
                jax.nn.relu(x),
                jnp.minimum(1, x),
                lax.clamp(x, y, np.float32(2)),
                jnp.where(x > y, x, y),
            ]

        self.check_elementwise(target, compute_results, *make_all_pairs(EDGE_VALUES, np.float32))

    def test_integer_arithmetic_never_traps(self, target):
        def compute_results(x, y):
            binary = (
                lax.add,
                lax.sub,
                lax.mul,
                lax.div,
                lax.rem,
                lax.min,
                lax.max,
                lax.lt,
                lax.bitwise_xor,
            )
            return [*(f(x, y) for f in binary), ~x, x << 3, x >> 2]

        for dtype in (np.int32, np.uint8):
            limits = np.iinfo(dtype)
            values = np.array([limits.min, limits.max, 0, 1, -1, 7, -7])
            self.check_elementwise(target, compute_results, *make_all_pairs(values, dtype))

    def test_conversions(self, target):
        types = [np.bool_, np.int8, np.uint8, np.int16, np.int32, np.uint32, np.float32]

        def compute_results(x, n, *stored_halves):
            halves = [x.astype(np.float16), x.astype(jnp.bfloat16)]
            widened = [half.astype(np.float32) for half in stored_halves]
            from_integers = [n.astype(a).astype(b) for a in types[:3] for b in types]
            return [
                *(x.astype(dtype) for dtype in types),
                x.clip(0, 9).astype(np.uint8),
                *halves,
                *widened,
                *from_integers,
            ]

        rng = np.random.default_rng(0)
        x = np.concatenate([EDGE_VALUES, 300 * rng.standard_normal(30)], dtype=np.float32)
        self.check_elementwise(
            target,
            compute_results,
            x,
            rng.integers(-300, 300, x.shape, np.int32),
            x[::-1].clip(-9, 9).astype(np.float16),
            x.astype(jnp.bfloat16),
        )

    def test_special_functions(self, target):
        def compute_results(x):
            functions = lax.exp, lax.erf, lax.tanh, lax.logistic, lax.rsqrt, lax.sin, lax.cos
            functions += lax.expm1, lax.log, lax.log1p, lax.atan, lax.asin, lax.acos
            return [*(function(x) for function in functions), x**3, x**-2]

        x = np.concatenate(
            [EDGE_VALUES, np.linspace(-100, 100, 201), np.linspace(-4, 4, 200)], dtype=np.float32
        )
        self.check_elementwise(target, compute_results, x, tolerance=1e-6)

    def test_ragged_blocks_in_two_dimensions(self, target):
        def run_kernel(x_ref, row_ref, out_ref):
            out_ref[...] = x_ref[...] + row_ref[...] + pl.program_id(0).astype(x_ref.dtype)

        block = pl.BlockSpec((4, 16), lambda i, j: (i, j))
        specs = {
            "in_specs": [block, pl.BlockSpec((None, 16), lambda i, j: (1, j))],
            "out_specs": block,
        }
        for dtype in (np.float32, np.int8):
            x = models.sample_array(np.random.default_rng(0), (10, 37), dtype)
            self.assert_matches_interpreter(
                target, run_kernel, make_spec(x.shape, dtype), x, x[:2], grid=(3, 3), **specs
            )

    def test_data_movement_and_reductions(self, target):
        def compute_results(x):
            moved = [x.T, x.reshape(13, 6), x[1::2, 2:9], jnp.concatenate([x, x[:, :3]], 1)]
            reduced = [x.sum(0), x.max(1), x.min(1, keepdims=True), x.max().reshape(1)]
            return [*moved, *reduced, x + lax.broadcasted_iota(x.dtype, x.shape, 1)]

        def run_kernel(x_ref, *out_refs):
            for ref, result in zip(out_refs, compute_results(x_ref[...]), strict=True):
                ref[...] = result

        x = np.random.default_rng(0).integers(-99, 99, (6, 13)).astype(np.float32)
        x[2, 12] = np.nan
        self.assert_matches_interpreter(target, run_kernel, jax.eval_shape(compute_results, x), x)

    def test_loops_branches_and_scratch(self, target):
        def run_kernel(x_ref, out_ref, scratch_ref):
            step = pl.program_id(0)
            scratch_ref[...] = x_ref[step, pl.ds(step, 8, 2)]
            total = lax.fori_loop(1, step, lambda i, t: t + x_ref[i, :8], jnp.zeros(8))

            @pl.loop(0, 3)
            def _(i):
                @pl.when(i != step)
                def _():
                    scratch_ref[...] += x_ref.at[i][pl.ds(step, 8)]

            branches = [lambda: total, lambda: -total, lambda: scratch_ref[...]]
            out_ref[...] = lax.switch(step - 1, branches) + scratch_ref[...] + pl.num_programs(0)

        x = np.arange(100, dtype=np.float32).reshape(5, 20)
        options = {
            "out_specs": pl.BlockSpec((None, 8), lambda i: (i, 0)),
            "scratch_shapes": [pl.ANY((8,), np.float32)],
        }
        self.assert_matches_interpreter(
            target, run_kernel, make_spec((5, 8)), x, grid=(5,), **options
        )

    def test_out_of_bounds_index_is_clamped(self, target):
        def run_kernel(x_ref, start_ref, out_ref):
            out_ref[...] = jnp.zeros(16)
            out_ref[pl.ds(start_ref[0], 4)] = x_ref[pl.ds(start_ref[0], 4)]

        self.assert_matches_interpreter(
            target,
            run_kernel,
            make_spec((16,)),
            np.arange(9, dtype=np.float32),
            np.array([10**9], np.int32),
        )

    def test_float_dot_is_ordered_with_stores(self, target):
        def run_kernel(x_ref, w_ref, out_ref, scratch_ref):
            scratch_ref[...] = x_ref[...]
            x = scratch_ref[...]
            scratch_ref[...] = jnp.ones((3, 5))
            out_ref[...] = x @ w_ref[...] + scratch_ref[...] @ (2 * w_ref[...])

        rng = np.random.default_rng(0)
        x, w = models.sample_array(rng, (3, 5)), models.sample_array(rng, (5, 21))
        self.assert_matches_interpreter(
            target,
            run_kernel,
            make_spec((3, 21)),
            x,
            w,
            scratch_shapes=[pl.ANY((3, 5), np.float32)],
            tolerance=1e-5,
        )

    def test_integer_dot_is_exact_at_dtype_limits(self, target):
        def run_kernel(x_ref, w_ref, out_ref):
            out_ref[...] = lax.dot_general(
                x_ref[...],
                w_ref[...],
                pallas_cpu.GROUPED_DIMENSIONS,
                preferred_element_type=np.int32,
            )

        dot, rng = target.integer_dot, np.random.default_rng(0)
        x = rng.choice([-128, 127] if dot.lhs == np.int8 else [0, 255], (4, 6, dot.group)).astype(
            dot.lhs
        )
        w = rng.choice([-128, 127], (6, 2 * target.lanes, dot.group)).astype(np.int8)
        self.assert_matches_interpreter(
            target, run_kernel, make_spec((4, 2 * target.lanes), np.int32), x, w
        )


class AccuracyTest(absltest.TestCase):
    def test_special_functions_meet_error_bound(self):
        x = np.concatenate(
            [np.linspace(-86, 88.7, 2**15), np.linspace(-9, 9, 2**15)], dtype=np.float32
        )
        spec = pl.BlockSpec((64,), lambda i: (i,))
        all_magnitudes = np.geomspace(1e-30, 3e38, 2**16, dtype=np.float32)
        cases = [(function, x) for function in (lax.exp, lax.erf, lax.tanh, lax.logistic, lax.sin)]
        cases.append((lax.expm1, x))
        near_zeros = np.float32(np.arange(-1920, 1920) * np.pi / 2).repeat(18)[: 2**16]
        cases += [(lax.sin, near_zeros), (lax.cos, near_zeros)]
        unit_interval = np.linspace(-1, 1, 2**16, dtype=np.float32)
        cases += [(f, unit_interval) for f in (lax.asin, lax.acos, lax.expm1, lax.log1p)]
        cases += [
            (f, inputs) for f in (lax.log, lax.log1p, lax.atan) for inputs in (x, all_magnitudes)
        ]
        for function, x in [*cases, (lax.sin, all_magnitudes), (lax.cos, -all_magnitudes)]:

            def run_kernel(x_ref, out_ref, function=function):
                out_ref[...] = function(x_ref[...])

            actual = pallas_cpu.pallas_call(
                run_kernel, make_spec(x.shape), grid=(1024,), in_specs=[spec], out_specs=spec
            )(x)
            with jax.enable_x64(True):
                np.testing.assert_allclose(
                    actual, function(x.astype(np.float64)), rtol=4e-7, atol=2e-38
                )


def _apply_and_store(function, x_ref, out_ref):
    out_ref[...] = function(x_ref[...])


class UnsupportedKernelTest(parameterized.TestCase):
    @parameterized.parameters(
        (lax.tan, (8,), np.float32, "primitive tan"),
        (lambda x: x + 1, (100, 100), np.float32, "does not fit in registers"),
        (lambda x: x * x, (8,), np.float16, "arithmetic in float16"),
        (lambda x: x @ x, (8, 8), np.int32, "cannot multiply int32"),
        (lambda x: x << x, (8,), np.int32, "shift's amount"),
        (
            lambda x: lax.while_loop(lambda y: y.sum() > 0, lax.neg, x),
            (8,),
            np.float32,
            "use fori_loop",
        ),
    )
    def test_error_names_unsupported_construct(self, function, shape, dtype, message):
        call = pl.pallas_call(
            functools.partial(_apply_and_store, function), make_spec(shape, dtype)
        )
        with self.assertRaisesRegex(pallas_cpu.UnsupportedError, message):
            program.lower_pallas_call(call, [make_spec(shape, dtype)], targets.AVX2)

    def test_shared_output_block_is_rejected(self):
        call = pl.pallas_call(
            functools.partial(_apply_and_store, lax.neg), make_spec((8,)), grid=(2,)
        )
        with self.assertRaisesRegex(pallas_cpu.UnsupportedError, "share an output block"):
            program.lower_pallas_call(call, [make_spec((8,))], targets.AVX2)
