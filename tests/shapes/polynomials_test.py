"""Polynomial arithmetic agrees with integer arithmetic at every point of a grid."""

import itertools
import random

from absl.testing import parameterized

from jaxort.shapes import polynomials

RANGES = [(-2, 2), (0, 3), (2, 4)]
POINTS = list(itertools.product(*(range(low, high + 1) for low, high in RANGES)))


def draw_terms(rng):
    """Returns terms that may repeat a monomial, or have the coefficient 0."""
    monomials = [rng.choices(range(len(RANGES)), k=rng.randint(0, 2)) for _ in range(4)]
    return [(tuple(sorted(each, reverse=True)), rng.randint(-3, 3)) for each in monomials]


def draw_polynomial(rng):
    return polynomials.collect_terms(draw_terms(rng)) or polynomials.from_constant(2)


def evaluate_on_grid(p):
    return [polynomials.evaluate_polynomial(p, point) for point in POINTS]


class PolynomialsTest(parameterized.TestCase):
    def test_evaluate_multiplies_repeated_variables(self):
        p = (((1, 0, 0), 2), ((0,), -1), ((), 7))
        self.assertEqual(polynomials.evaluate_polynomial(p, [3, 5]), 2 * 5 * 3 * 3 - 3 + 7)

    @parameterized.parameters(range(10))
    def test_collect_is_canonical_and_preserves_values(self, seed):
        rng = random.Random(seed)
        terms = draw_terms(rng)
        p = polynomials.collect_terms(terms)
        self.assertEqual(evaluate_on_grid(p), evaluate_on_grid(terms))
        self.assertEqual(p, polynomials.collect_terms(rng.sample(terms, len(terms))))
        self.assertEqual(
            polynomials.collect_terms(p + polynomials.negate_polynomial(p)),
            polynomials.from_constant(0),
        )

    @parameterized.parameters(range(10))
    def test_multiply_matches_integers(self, seed):
        rng = random.Random(seed)
        p, q = draw_polynomial(rng), draw_polynomial(rng)
        expected = [a * b for a, b in zip(evaluate_on_grid(p), evaluate_on_grid(q), strict=True)]
        self.assertEqual(evaluate_on_grid(polynomials.multiply_polynomials(p, q)), expected)
        self.assertEqual(
            polynomials.multiply_polynomials(p, q), polynomials.multiply_polynomials(q, p)
        )

    @parameterized.parameters(range(10))
    def test_divide_inverts_multiply_and_rejects_remainder(self, seed):
        rng = random.Random(seed)
        p = draw_polynomial(rng)
        q = polynomials.multiply_polynomials(
            draw_polynomial(rng), (((1,), 1), ((), 1))
        )  # Never constant.
        product = polynomials.multiply_polynomials(p, q)
        self.assertEqual(polynomials.divide_polynomials(product, q), p)
        inexact = polynomials.collect_terms(product + polynomials.from_constant(1))
        self.assertIsNone(polynomials.divide_polynomials(inexact, q))

    @parameterized.parameters(range(10))
    def test_bounds_contain_all_values(self, seed):
        p = draw_polynomial(random.Random(seed))
        low, high = polynomials.compute_bounds(p, RANGES)
        for value in evaluate_on_grid(p):
            self.assertBetween(value, low, high)

    @parameterized.parameters(range(5))
    def test_bounds_of_linear_polynomial_are_tight(self, seed):
        rng = random.Random(seed)
        p = polynomials.collect_terms((m, rng.randint(-3, 3)) for m in [(), (0,), (1,), (2,)])
        values = evaluate_on_grid(p)
        self.assertEqual(polynomials.compute_bounds(p, RANGES), (min(values), max(values)))
