import numpy as np
import onnx
from absl.testing import parameterized

import jaxort
from jaxort.opperf import catalog
from jaxort.ops import registry


def select_cases(*names, size="small", inputs=(), dtype=None):
    return catalog.select_cases(names, size, inputs, dtype)


class CatalogTest(parameterized.TestCase):
    def test_each_operator_has_a_case_or_is_excluded(self):
        registered = [
            f"{domain}.{name}".lstrip(".")
            for (domain, name), versions in registry.OPERATORS.items()
            if domain != registry.INTERNAL and not versions[0].is_custom
        ]
        for size in "small", "large":
            covered = {case.operator for case in select_cases(size=size)}
            self.assertCountEqual([*covered, *catalog.EXCLUDED_OPERATORS], registered)

    def test_each_small_case_is_a_valid_model(self):
        for case in select_cases():
            with self.subTest(case.operator):
                model, feeds = case.build_model()
                session = jaxort.InferenceSession(model.SerializeToString())
                self.assertCountEqual([port.name for port in session.get_inputs()], feeds)
                del model.graph.output[:]  # The checker requires output shapes; runtimes do not.
                onnx.checker.check_model(model, full_check=True)

    def test_case_descriptions_are_unique(self):
        cases = select_cases(size="both")
        descriptions = {(c.operator, c.describe_inputs(), c.describe_attributes()) for c in cases}
        self.assertLen(descriptions, len(cases))

    def test_weights_are_initializers_and_data_are_feeds(self):
        model, feeds = select_cases("ConvTranspose")[0].build_model()
        self.assertEqual([x.shape for x in feeds.values()], [(32, 3, 64)])
        self.assertEqual([x.dims for x in model.graph.initializer], [[3, 64, 3], [64]])
        operands = select_cases("Sum")[0].build_model()[1].values()
        self.assertLen({x.tobytes() for x in operands}, 8)

    @parameterized.parameters(
        (["TopK", "sort"], ["TopK", "TopK"]),
        (["sorting"], ["TopK", "TopK", "ArgMax", "ArgMin"]),
        (["Gelu", "BiasGelu"], ["Gelu", "com.microsoft.BiasGelu"]),
        (["com.microsoft.Gelu"], ["com.microsoft.Gelu"]),
    )
    def test_names_select_operators_categories_and_variants(self, names, operators):
        self.assertEqual([case.operator for case in select_cases(*names)], operators)

    @parameterized.parameters(
        ("sort", {"shapes": [(5, 7)], "axis": 1}, "float16(5x7) 7", "axis=1 largest=0"),
        ("TopK", {"k": [3], "axis": None}, "float16(10000x1) 3", ""),
        (
            "Conv",
            {"shapes": [(1, 2, 9), (4, 2, 3)], "pads": None},
            "float16(1x2x9) float16(4x2x3)",
            "",
        ),
        ("Neg", {"shapes": [(2,), (3,)]}, "float16(2) float16(3)", ""),
    )
    def test_custom_case_overrides_shapes_and_attributes(self, name, changes, inputs, attributes):
        (case,) = select_cases(name, inputs=[changes], dtype="float16")
        self.assertEqual((case.describe_inputs(), case.describe_attributes()), (inputs, attributes))

    def test_dtype_applies_to_float_constants_but_not_scales(self):
        for name, expected in {"Clip": np.float64, "Resize": np.float32}.items():
            model, _ = select_cases(name, dtype="float64")[0].build_model()
            self.assertEqual(onnx.numpy_helper.to_array(model.graph.initializer[0]).dtype, expected)
