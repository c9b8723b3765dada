"""Shape constraints accept exactly the input sizes that a trace is valid for."""

import itertools
import math
import pickle
import random

from absl.testing import parameterized

from jaxort.shapes import sizes
from jaxort.shapes.constraints import ShapeConstraints
from jaxort.shapes.sizes import ShapeEnv


def create_constraints(function) -> ShapeConstraints:
    """Returns the constraints from tracing `function` on a size from 5 to 8, with the hint 6."""
    with ShapeEnv() as shape_env:
        shape_env.current_node = "Node"
        n = shape_env.create_symbol("n", 0, 6, (5, 8))
        function(n)
    return ShapeConstraints.from_shape_env(shape_env, [n])


class ShapeConstraintsTest(parameterized.TestCase):
    @parameterized.parameters(range(10))
    def test_accepts_exactly_sizes_that_satisfy_bounds_relations_and_guards(self, seed):
        rng = random.Random(seed)
        hints, offset, threshold = (rng.randint(2, 5), rng.randint(3, 6)), *rng.sample(range(4), 2)
        with ShapeEnv() as shape_env:
            n = shape_env.create_symbol("n", 0, hints[0], (2, 5))
            m = shape_env.create_symbol("m", 1, hints[1], (3, 6))
            result = m - n >= threshold
        constraints: ShapeConstraints = pickle.loads(
            pickle.dumps(ShapeConstraints.from_shape_env(shape_env, [n, m, n + offset, 2]))
        )
        self.assertEqual(constraints.input_symbol_count, 2)
        for a, b, c, d in itertools.product(range(1, 7), range(2, 8), range(2, 9), (2, 3)):
            is_in_bucket = 2 <= a <= 5 and 3 <= b <= 6 and c == a + offset and d == 2
            is_valid = is_in_bucket and (b - a >= threshold) == result
            call = [a, b, c, d]
            self.assertEqual(constraints.evaluate_symbols(call), [a, b] if is_in_bucket else None)
            self.assertEqual(constraints.match_sizes(call), [a, b] if is_valid else None)
            self.assertEqual(bool(constraints.find_violation(call)), is_in_bucket and not is_valid)

    def test_derived_symbols_are_evaluated_for_each_call(self):
        constraints = create_constraints(
            lambda n: (n // 2, sizes.apply_on_host("sqrt", math.sqrt, n))
        )
        for n in range(5, 9):
            self.assertEqual(constraints.match_sizes([n]), [n, n // 2, math.sqrt(n)])

    def test_rejects_derived_symbol_outside_estimated_bounds(self):
        # At the bounds and the hint, 5, 8 and 6, the value is 1.
        constraints = create_constraints(lambda n: sizes.apply_on_host("gcd", math.gcd, n, 7))
        self.assertEqual([n for n in range(5, 9) if constraints.match_sizes([n])], [5, 6, 8])

    def test_descriptions_name_node_and_guard(self):
        constraints = create_constraints(lambda n: (n < 8, int(n)))
        self.assertEqual(str(constraints), "n from 5 to 8")
        self.assertEqual(
            constraints.describe_specializations(), " Node needs n - 6 == 0, which specializes it."
        )
        self.assertEqual(constraints.find_violation([7]), "Node needs n - 6 == 0")
