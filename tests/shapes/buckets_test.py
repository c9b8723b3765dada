"""Buckets contain their sizes, and generalization reproduces every call that it has seen."""

import random

from absl.testing import parameterized

from jaxort.shapes import buckets, polynomials, sizes
from jaxort.shapes.sizes import ShapeEnv


def generalize_calls(call, *previous_calls, is_batch=False, specialized=()):
    shape_env = ShapeEnv()
    roles = [buckets.SizeInfo(f"size{i}", is_batch) for i in range(len(call))]
    return shape_env, buckets.create_symbolic_sizes(
        shape_env, call, previous_calls, roles, specialized=specialized
    )


class BucketsTest(parameterized.TestCase):
    @parameterized.parameters(False, True)
    def test_bucket_contains_size_and_bounds_padding(self, with_headroom):
        for size in [*range(70), *random.Random(0).sample(range(2**31), 100)]:
            low, high = buckets.get_bucket(size, with_headroom=with_headroom)
            self.assertBetween(size, low, high)
            self.assertEqual(buckets.get_bucket(high, with_headroom=with_headroom), (low, high))
            self.assertEqual(buckets.get_bucket(-size, with_headroom=with_headroom), (-high, -low))
            if size <= 1:
                self.assertEqual(low, high)
            elif with_headroom and size <= 32:
                self.assertEqual((low, high), (1, 32))
            else:
                self.assertEqual(high.bit_count(), 1)
                self.assertLess(high, 2 * low)

    @parameterized.parameters(range(10))
    def test_expressions_reproduce_all_calls(self, seed):
        rng = random.Random(seed)
        draws = [(rng.randint(2, 99), rng.randint(100, 999)) for _ in range(4)]
        calls = [[n, m, n, n + 5, n + m, 7] for n, m in draws]
        shape_env, dims = generalize_calls(*calls)
        self.assertLen(shape_env.symbols, 2)
        self.assertEqual(list(map(sizes.get_hint, dims)), calls[0])
        for dim, size in zip(dims, calls[0], strict=True):
            self.assertBetween(size, *sizes.get_bounds(dim))
        for call in calls:
            values = [call[symbol.position] for symbol in shape_env.symbols]
            actual = [polynomials.evaluate_polynomial(sizes.get_terms(dim), values) for dim in dims]
            self.assertEqual(actual, call)

    def test_constant_specialized_zero_and_one_stay_concrete(self):
        shape_env, dims = generalize_calls([5, 9, 0, 1], [5, 20, 7, 4], specialized={1})
        self.assertEmpty(shape_env.symbols)
        self.assertEqual(dims, [5, 9, 0, 1])

    @parameterized.parameters((False, 3, (1, 32)), (True, 3, (3, 4)), (True, 2, (2, 2)))
    def test_batch_size_has_no_headroom(self, is_batch, size, expected):
        _, (dim,) = generalize_calls([size], [9], is_batch=is_batch)
        self.assertEqual(sizes.get_bounds(dim), expected)
