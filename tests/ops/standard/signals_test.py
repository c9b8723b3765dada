import numpy as np
from absl.testing import absltest

from tests import models

HANN_WINDOW = np.hanning(21)[:-1].astype(np.float32)


class StftTest(absltest.TestCase):
    def test_matches_onnxruntime_with_dynamic_length(self):
        signals = [models.sample_array(np.random.default_rng(0), (2, n, 1)) for n in (20, 47, 60)]
        model, _ = models.make_node_model("STFT", [signals[0], np.int64(5), HANN_WINDOW], fed=[0])
        models.assert_agrees_on_all_feeds(
            models.clear_input_sizes(model), [{"x0": x} for x in signals]
        )

    def test_constant_signal_has_defined_phase_in_every_bin(self):
        y = models.run_node(
            "STFT", [np.full((1, 20, 1), -0.03, np.float32), np.int64(5), HANN_WINDOW]
        )
        self.assertTrue(y.any(axis=-1).all())
        self.assertAlmostEqual(np.arctan2(*y[0, 0, 0, ::-1]), np.pi, 6)
        self.assertGreater(y[0, 0, 0, 1], 0)
