import numpy as np
from absl.testing import parameterized

from tests import models

GATE_COUNTS = {"RNN": 1, "GRU": 3, "LSTM": 4}


class RecurrentTest(parameterized.TestCase):
    @parameterized.parameters(
        ("RNN", "forward", {"activations": ["Relu"]}),
        ("RNN", "bidirectional", {"clip": 0.5}),
        ("GRU", "reverse", {}),
        ("GRU", "bidirectional", {"linear_before_reset": 1}),
        ("LSTM", "bidirectional", {}),
        ("LSTM", "reverse", {"input_forget": 1, "clip": 1.0}),
    )
    def test_matches_onnxruntime_with_dynamic_length(self, op_type, direction, attributes):
        rng, direction_count, gate_rows = (
            np.random.default_rng(0),
            1 + (direction[0] == "b"),
            5 * GATE_COUNTS[op_type],
        )
        w, r, b = (
            models.sample_array(rng, (direction_count, *s)) / 2
            for s in ((gate_rows, 3), (gate_rows, 5), [2 * gate_rows])
        )

        def make_feeds(step_count, batch):
            lengths = rng.integers(1, step_count, batch, np.int32, endpoint=True)
            x, h = (
                models.sample_array(rng, (step_count, batch, 3)),
                models.sample_array(rng, (direction_count, batch, 5)),
            )
            return {"x0": x, "x4": lengths, "x5": h}

        x, lengths, h = make_feeds(2, 2).values()
        model, _ = models.make_node_model(
            op_type,
            [x, w, r, b, lengths, h],
            fed=[0, 4, 5],
            outputs=2 + (op_type == "LSTM"),
            direction=direction,
            hidden_size=5,
            **attributes,
        )
        calls = [make_feeds(*sizes) for sizes in [(4, 2), (7, 3), (5, 4), (1, 1)]]
        models.assert_agrees_on_all_feeds(models.clear_input_sizes(model), calls)
