import numpy as np
from absl.testing import parameterized

import jaxort
from tests import models

X = np.float32([[1, -2, 0], [0, 0, 0], [-3, 2, 5], [np.nan, 1, 7]])
WORDS = np.array([["a", "b"], ["z", "a"]], object)
LINEAR_ATTRIBUTES = {
    "coefficients": [1.0, -1.0, 0.5, 0.0, 0.0, 0.0, 0.1, 0.2, 0.3],
    "intercepts": [0.2, 0.0, 0.1],
}


def make_ml_model(op_type, inputs, version=3, **keywords):
    model, feeds = models.make_node_model(op_type, inputs, domain="ai.onnx.ml", **keywords)
    model.opset_import[1].version = version
    return model, feeds


class FeaturesTest(parameterized.TestCase):
    @parameterized.parameters(
        ("ArrayFeatureExtractor", [X[0], [2, 0]], {}),
        ("ArrayFeatureExtractor", [WORDS, [[1]]], {}),
        ("Binarizer", [X[:3]], {"threshold": 1.0}),
        ("CategoryMapper", [WORDS], {"cats_strings": ["a", "b"], "cats_int64s": [7, 3]}),
        ("CategoryMapper", [[3, 4]], {"cats_strings": ["a", "b"], "cats_int64s": [7, 3]}),
        ("FeatureVectorizer", [X, X], {"inputdimensions": [2, 4]}),
        ("Imputer", [X], {"imputed_value_floats": [7.0, 8.0, 9.0]}),
        ("Imputer", [X], {"imputed_value_floats": [7.0], "replaced_value_float": np.nan}),
        ("Imputer", [[[1, 2]]], {"imputed_value_int64s": [7], "replaced_value_int64": 2}),
        ("LabelEncoder", [WORDS], {"version": 1, "classes_strings": ["b", "a"]}),
        (
            "LabelEncoder",
            [X],
            {"version": 4, "keys_floats": [5.0, np.nan], "values_int64s": [1, 2]},
        ),
        (
            "LabelEncoder",
            [[2**53, 2**53 + 1]],
            {"keys_int64s": [2**53 + 1], "values_strings": ["a"]},
        ),
        ("LabelEncoder", [WORDS], {"keys_strings": ["a"], "values_floats": [2.0]}),
        *(("Normalizer", [X[:3]], {"norm": norm}) for norm in ("MAX", "L1", "L2")),
        ("OneHotEncoder", [X[:3]], {"cats_int64s": [5, 0, 1]}),
        ("OneHotEncoder", [WORDS], {"cats_strings": ["b", "a"]}),
        ("Scaler", [X], {"offset": [1.0], "scale": [2.0]}),
        ("Scaler", [[[1, 2]]], {"offset": [0.5, 1.0], "scale": [2.0, 3.0]}),
        ("LinearRegressor", [X[0]], {"targets": 3, **LINEAR_ATTRIBUTES}),
        *(
            (
                "LinearClassifier",
                [X[:3]],
                {
                    "classlabels_ints": [4, 5, 6],
                    "outputs": 2,
                    "post_transform": name,
                    **LINEAR_ATTRIBUTES,
                },
            )
            for name in ("NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO")
        ),
    )
    def test_node_matches_onnxruntime(self, op_type, inputs, keywords):
        for fed in (None, ()):
            models.assert_agrees(*make_ml_model(op_type, inputs, fed=fed, **keywords))

    def test_probit_is_inverse_normal_cdf(self):
        model, feeds = make_ml_model(
            "LinearRegressor", [np.float32([[0.975]])], coefficients=[1.0], post_transform="PROBIT"
        )
        models.assert_close(
            jaxort.InferenceSession(model).run(None, feeds)[0], np.float32([[1.959964]])
        )

    def test_unknown_category_raises_when_zeros_is_disabled(self):
        model, feeds = make_ml_model("OneHotEncoder", [WORDS], cats_strings=["a", "b"], zeros=0)
        with self.assertRaisesRegex(jaxort.errors.InvalidArgument, "'node'.*none of the 2"):
            jaxort.InferenceSession(model).run(None, feeds)

    @parameterized.parameters(
        ("DENSE", "TO_FLOAT", [[2.5, 1.0]]),
        ("SPARSE", "TO_INT64", [[0, 2, 0, 1, 0]]),
    )
    def test_cast_map_converts_without_mutating_model(self, map_form, cast_to, expected):
        attributes = f'map_form = "{map_form}", cast_to = "{cast_to}", max_map = 5'
        body = f"y = ai.onnx.ml.CastMap<{attributes}>(x)"
        model = models.parse_model(f"(map(int64, float) x) => (y) {{ {body} }}")
        serialized = model.SerializeToString()
        (y,) = jaxort.InferenceSession(model).run(None, {"x": {3: 1.0, 1: 2.5}})
        self.assertEqual(y.tolist(), expected)
        self.assertEqual(model.SerializeToString(), serialized)
