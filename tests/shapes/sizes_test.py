"""Symbolic sizes agree with Python ints for all input sizes that satisfy their guards."""

import concurrent.futures
import itertools
import operator
import random

import jax
import numpy as np
from absl.testing import parameterized

from jaxort.shapes import dynamic_padder, polynomials, sizes
from jaxort.shapes.constraints import ShapeConstraints
from jaxort.shapes.sizes import ShapeEnv, UnprovableError

RANGES = [(1, 8), (5, 12)]
POINTS = list(itertools.product(*(range(low, high + 1) for low, high in RANGES)))
ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


def create_symbols(shape_env: ShapeEnv, hints):
    return [shape_env.create_symbol("nm"[i], i, hint, RANGES[i]) for i, hint in enumerate(hints)]


def draw_expression(rng, depth):
    """Returns a random function of two sizes, which may be symbolic or ints."""
    if depth == 0:
        constant = rng.choice([-3, 1, 2, 4, 6])
        return rng.choice([lambda n, m: n, lambda n, m: m, lambda n, m: constant])
    function = rng.choice(ARITHMETIC)
    left, right = (draw_expression(rng, rng.randrange(depth)) for _ in range(2))
    return lambda n, m: function(left(n, m), right(n, m))


class SymbolicSizeTest(parameterized.TestCase):
    def assert_matches_ints(self, function, hints):
        """Traces `function` at `hints`, and returns the points at which the trace is valid."""
        with ShapeEnv() as shape_env:
            symbols = create_symbols(shape_env, hints)
            result = function(*symbols)
        constraints = ShapeConstraints.from_shape_env(shape_env, symbols)
        self.assertEqual(sizes.get_hint(result), function(*hints))
        valid_points = [point for point in POINTS if constraints.match_sizes(point) is not None]
        self.assertIn(hints, valid_points)
        for point in valid_points:
            actual = polynomials.evaluate_polynomial(
                sizes.get_terms(result), constraints.match_sizes(point)
            )
            self.assertEqual(actual, function(*point), f"at {point}, traced at {hints}")
            self.assertBetween(actual, *sizes.get_bounds(result))
        return valid_points

    @parameterized.parameters(range(10))
    def test_arithmetic_matches_ints_within_bounds(self, seed):
        rng = random.Random(seed)
        for _ in range(20):
            function, hints = draw_expression(rng, 3), rng.choice(POINTS)
            try:
                function(*hints)
            except ZeroDivisionError:
                continue
            self.assert_matches_ints(function, hints)

    @parameterized.parameters((comparison,) for comparison in COMPARISONS)
    def test_guard_accepts_exactly_the_sizes_with_the_same_result(self, comparison):
        functions = [
            comparison,
            lambda n, m: comparison(n, 1),
            lambda n, m: comparison(7, m),
            lambda n, m: comparison(2 * n + 1, m),
            lambda n, m: comparison(m % 4, n // 3),
        ]
        for function, hints in itertools.product(functions, random.Random(0).sample(POINTS, 8)):
            expected = [point for point in POINTS if function(*point) == function(*hints)]
            self.assertEqual(self.assert_matches_ints(function, hints), expected)

    @parameterized.parameters(
        (jax.core.max_dim,), (jax.core.min_dim,), (lambda n, m: abs(n - m),), (lambda n, m: -n,)
    )
    def test_max_min_abs_and_negation_match_ints(self, function):
        for hints in random.Random(0).sample(POINTS, 16):
            self.assert_matches_ints(function, hints)

    def test_comparison_that_bounds_decide_adds_no_guard(self):
        with ShapeEnv() as shape_env:
            n, m = create_symbols(shape_env, (3, 6))
            self.assertEqual([n > 0, m == 1, n + m == m + n, n >= 9], [True, False, True, False])
        self.assertEmpty(shape_env.guards)

    def test_int_specializes_to_hint(self):
        valid_points = self.assert_matches_ints(lambda n, m: int(n), (3, 6))
        self.assertEqual(valid_points, [point for point in POINTS if point[0] == 3])

    def test_guard_records_first_node(self):
        with ShapeEnv() as shape_env:
            n, _ = create_symbols(shape_env, (3, 6))
            for node in ("first", "second"):
                shape_env.current_node = node
                self.assertFalse(n == 1)
        self.assertEqual(list(shape_env.guards.values()), ["first"])

    def test_inequality_inside_jax_adds_no_guard(self):
        with ShapeEnv() as shape_env:
            n, _ = create_symbols(shape_env, (3, 6))
            x = jax.ShapeDtypeStruct((n,), np.float32)
            self.assertEqual(jax.eval_shape(lambda x: x[:, None] * x, x).shape, (n, n))
        self.assertEmpty(shape_env.guards)

    def test_equality_is_structural_outside_trace(self):
        with ShapeEnv() as shape_env, ShapeEnv() as other_env:
            n, _ = create_symbols(shape_env, (3, 6))
            self.assertFalse(n == create_symbols(other_env, (3, 6))[0])
            with concurrent.futures.ThreadPoolExecutor(1) as executor:
                self.assertFalse(executor.submit(operator.eq, n, 3).result())
        self.assertEqual([n == 3, n == n + 0], [False, True])
        self.assertEmpty(shape_env.guards)

    def test_unbacked_symbol_has_bounds_and_cannot_be_guarded(self):
        with ShapeEnv() as shape_env:
            x = jax.ShapeDtypeStruct((8,), np.float32)
            result = jax.eval_shape(
                lambda x: dynamic_padder.truncate_rows(shape_env, x, x.argmax(), x), x
            )
            (count,) = result.shape
            self.assertEqual((sizes.get_hint(count), sizes.get_bounds(count)), (None, (0, 8)))
            self.assertTrue(count <= 8)
            for guard in (int, lambda n: n == 1, lambda n: n > 0):
                self.assertRaises(UnprovableError, guard, count)
