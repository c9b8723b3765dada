import numpy as np
from absl.testing import parameterized

from tests.passes.helpers import run_and_count_steps


class PadFusionTest(parameterized.TestCase):
    @parameterized.parameters(
        ([0, 0, 1, 2, 0, 0, 0, 3], "", 0),
        ([0, 0, 1, 2, 0, 0, 0, 3], '<mode = "edge">', 1),
        ([0, 0, 1, 2, 0, 0, -1, 3], "", 1),
        ([1, 0, 1, 2, 0, 0, 0, 3], "", 1),
    )
    def test_only_spatial_zero_padding_is_fused(self, pads, mode, expected_pad_count):
        steps = run_and_count_steps(
            f"""(float[2, 3, 6, 7] x) => (y) {{
                a = Pad{mode}(x, pads)  y = Conv<pads = [1, 0, 2, 0]>(a, w)
            }}""",
            x=(2, 3, 6, 7), w=(4, 3, 3, 3), pads=np.array(pads),
        )  # fmt: skip
        self.assertEqual(steps["Pad"], expected_pad_count)
