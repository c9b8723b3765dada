import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import lax

from jaxort.kernels.convolution.weights import pack_panels
from jaxort.kernels.recurrence import recurrence
from jaxort.kernels.recurrence.cells import Cell, CellWeights
from jaxort.pallas_cpu.codegen import targets
from tests import models
from tests.kernels import harness

HIDDEN_SIZE = 37


def update_state(inputs, sums, state, peepholes):
    gate = jnp.tanh(inputs[0] + sums[0] + peepholes[0] * state[1])
    return [gate * jnp.tanh(inputs[2] + sums[2]), state[1] / 2 + inputs[1] * sums[1]]


CELL = Cell(update_state, lambda inputs, sums, h: jnp.tanh(inputs[1] + sums[1]) * h)


def make_arguments(target, lengths):
    rng, widths = np.random.default_rng(0), (2 * HIDDEN_SIZE, HIDDEN_SIZE)
    matrices = [
        pack_panels(models.sample_array(rng, (n, HIDDEN_SIZE)) / 6, 1, target) for n in widths
    ]
    weights = CellWeights(matrices, *(models.sample_array(rng, (n, HIDDEN_SIZE)) for n in (3, 2)))
    projected = [models.sample_array(rng, (4, 7, n)) for n in widths]
    return projected, weights, list(models.sample_array(rng, (2, 7, HIDDEN_SIZE))), lengths


class RecurrenceTest(parameterized.TestCase):
    @parameterized.named_parameters(harness.TARGETS)
    def test_matches_reference(self, target):
        arguments = make_arguments(target or targets.AVX512_VNNI, np.int32([4, 0, 1, 2, 3, 4, 4]))
        cpu = harness.make_cpu_backend(target)
        harness.assert_matches_reference(recurrence, cpu, *arguments, cell=CELL, is_reversed=True)

    @parameterized.parameters(False, True)
    def test_padding_is_skipped(self, is_reversed):
        keywords = {"cell": CELL, "is_reversed": is_reversed}
        projected, weights, state, _ = arguments = make_arguments(harness.HOST_TARGET, None)
        expected = recurrence.reference(
            lax.Precision.HIGHEST, *jax.device_put(arguments), **keywords
        )
        projected = [harness.pad_with_poison(x, (8, 16, x.shape[2])) for x in projected]
        state = [harness.pad_with_poison(x, (16, HIDDEN_SIZE)) for x in state]
        padded, true_sizes = (
            jax.device_put((projected, weights, state, None)),
            tuple(np.int32([4, 7])),
        )
        cpu, masked = (
            harness.make_cpu_backend(harness.HOST_TARGET),
            recurrence.padding.mask_padding(true_sizes, *padded),
        )
        for results in (
            recurrence.cpu(cpu, *padded, **keywords, true_sizes=true_sizes),
            recurrence.reference(lax.Precision.HIGHEST, *masked, **keywords),
        ):
            jax.tree.map(
                lambda x, y: models.assert_close(x[tuple(map(slice, y.shape))], y),
                results,
                expected,
            )
