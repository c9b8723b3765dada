import itertools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import lax

import jaxort
from jaxort.kernels import rearrange
from tests import models
from tests.kernels import harness

SHAPE = (3, 5, 7, 75)
GATHER_INDICES = np.array([[2, -1, 0], [9, 1, -9]])  # Two are out of range.
OPERATIONS = {
    "pad_last": lambda x: lax.pad(x, x[0, 0, 0, 1], [(0, 0, 0), (1, 2, 1), (0, 0, 0), (70, 3, 0)]),
    "pad_and_crop": lambda x: lax.pad(x, x[0, 0, 0, 1], [(-1, 1, 0), (2, -3, 0), *[(0, 0, 0)] * 2]),
    "crop_and_pad": lambda x: lax.pad(x, x[0, 0, 0, 1], [*[(0, 0, 0)] * 3, (-9, 4, 0)]),
    "slice_last": lambda x: lax.slice(x, (1, 0, 2, 3), (3, 5, 6, 72), (1, 2, 1, 1)),
    "slice_first": lambda x: lax.slice_in_dim(x, 1, 3),
    "stride": lambda x: lax.slice_in_dim(x, 1, 7, 2, axis=2),
    "tile": lambda x: jnp.tile(x, (2, 1, 3, 1)),
    "broadcast": lambda x: lax.broadcast_in_dim(x, (3, 2, 5, 4, 7, 75), (0, 2, 4, 5)),
    "transpose": lambda x: x.transpose(2, 0, 1, 3),
    "gather": lambda x: x.at[:, GATHER_INDICES].get(mode="fill"),
    "gather_pairs": lambda x: x.at[GATHER_INDICES, :, GATHER_INDICES].get(mode="clip"),
}


def assert_matches_reference(cpu, move, x):
    *earlier, last = (program := jax.make_jaxpr(move)(x)).eqns
    operands = jax.core.eval_jaxpr(
        program.jaxpr.replace(eqns=earlier, outvars=last.invars), program.consts, x
    )
    keywords = {"primitive": last.primitive, "parameters": tuple(last.params.items())}
    harness.assert_matches_reference(
        rearrange.KERNEL, cpu, x, operands[1:], tolerance=0, **keywords
    )


class RearrangeTest(parameterized.TestCase):
    @parameterized.named_parameters(
        (f"{machine}_{name}", target, OPERATIONS[name])
        for (machine, target), name in itertools.product(harness.TARGETS, OPERATIONS)
        if target in (harness.HOST_TARGET, None) or name == "pad_last"
    )
    def test_matches_reference(self, target, move):
        x = jnp.asarray(models.sample_array(np.random.default_rng(0), SHAPE))
        assert_matches_reference(harness.make_cpu_backend(target), move, x)

    @parameterized.parameters((5, -7), (-5, 7))
    def test_long_contiguous_copy_is_split_across_threads(self, before, after):
        x = jnp.asarray(models.sample_array(np.random.default_rng(0), (2, 100_003)))
        widths = [(1, 0, 0), (before, after, 0)]
        assert_matches_reference(
            harness.make_cpu_backend(harness.HOST_TARGET), lambda x: lax.pad(x, x[0, 0], widths), x
        )

    @parameterized.product(
        [
            {"op_type": "Pad", "rest": [[0, 1, -2, 0, 3, 1]]},
            {"op_type": "Slice", "rest": [[1, 2], [-1, 500], [1, 2]]},
            {"op_type": "Tile", "rest": [[1, 2, 2]]},
            {"op_type": "Expand", "rest": [[2, 1, 1, 1]]},
            {"op_type": "Gather", "rest": [[3, -1, 0, 0, 1]]},
        ],
        dtype=[np.float32, np.int64, np.uint8, np.float16, np.bool_],
    )
    def test_large_input_uses_kernel(self, op_type, rest, dtype):
        x = models.sample_array(np.random.default_rng(0), (4, 200, 400), dtype)
        model, feeds = models.make_node_model(op_type, [x, *rest], fed=[0])
        session = models.assert_agrees(model, feeds, tolerance=0)
        self.assertEqual(
            models.count_kernel_calls(models.get_compiled_text(session)), models.ON_CPU
        )

    def test_each_split_output_uses_kernel(self):
        x = models.sample_array(np.random.default_rng(0), (700, 600))
        model, feeds = models.make_node_model(
            "Split", [x, [100, 200, 300]], fed=[0], outputs=3, axis=1
        )
        session = models.assert_agrees(model, feeds, tolerance=0)
        self.assertEqual(
            models.count_kernel_calls(models.get_compiled_text(session)), 3 * models.ON_CPU
        )

    def test_gather_supports_grad_and_vmap(self):
        rng = np.random.default_rng(0)
        table, ids = models.sample_array(rng, (50, 512)), rng.integers(0, 50, (2, 200), np.int32)
        model = jaxort.load(models.make_node_model("Gather", [table, ids[0]], fed=[1])[0])
        np.testing.assert_array_equal(jax.vmap(model)(ids), table[ids])
        (gradient,) = jax.grad(lambda p: model.apply(p, ids[0]).sum())(model.params).values()
        np.testing.assert_array_equal(gradient[:, 7], np.bincount(ids[0], minlength=50))

    def test_inverse_transposes_emit_no_copy(self):
        model = models.parse_model(
            """(float[1, 60, 60, 32] x) => (y) {
                first = Transpose<perm = [0, 3, 1, 2]>(x)
                y = Conv(first, w)
            }""",
            w=models.sample_array(np.random.default_rng(0), (16, 32, 1, 1)),
        )
        x = models.sample_array(np.random.default_rng(0), (1, 60, 60, 32))
        self.assertNotIn(
            "dynamic-slice", models.get_compiled_text(models.assert_agrees(model, {"x": x}))
        )
