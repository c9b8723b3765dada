"""Models that skl2onnx and onnxmltools export."""

import warnings

import jax
import numpy as np
from absl.testing import parameterized

import jaxort
from tests import models

with warnings.catch_warnings(action="ignore"):
    import lightgbm
    import onnxmltools
    import skl2onnx
    import xgboost
    from onnxmltools.convert.common import data_types as tool_types
    from skl2onnx.common import data_types
    from sklearn import (
        ensemble,
        feature_extraction,
        feature_selection,
        impute,
        linear_model,
        naive_bayes,
        neighbors,
        neural_network,
        pipeline,
        preprocessing,
        svm,
        tree,
    )

RNG = np.random.default_rng(0)
X = RNG.standard_normal((300, 6)).astype(np.float32)
X_WITH_NANS = np.where(RNG.random(X.shape) < 0.1, np.nan, X)
SIGNAL = X[:, 0] + X[:, 1] * X[:, 2] + 0.3 * RNG.standard_normal(300)
TARGETS = {
    "regression": SIGNAL,
    "multi_output": np.c_[SIGNAL, X[:, 3]],
    "binary": (SIGNAL > 0) * 4 + 3,
    "multiclass": np.digitize(SIGNAL, [-1, 0, 1]),
    "strings": np.array(["low", "mid", "high"])[np.digitize(SIGNAL, [-0.5, 0.5])],
}
ENSEMBLE_OPTIONS = {"n_estimators": 11, "random_state": 0}
CLASSIFIERS = {
    "tree": lambda: tree.DecisionTreeClassifier(random_state=0),
    "forest": lambda: ensemble.RandomForestClassifier(**ENSEMBLE_OPTIONS),
    "boosting": lambda: ensemble.GradientBoostingClassifier(**ENSEMBLE_OPTIONS),
    "logistic": linear_model.LogisticRegression,
    "linear_svc": svm.LinearSVC,
    "svc": svm.SVC,
    "polynomial_svc": lambda: svm.SVC(kernel="poly", probability=True, random_state=0),
    "bayes": naive_bayes.GaussianNB,
    "neighbours": neighbors.KNeighborsClassifier,
    "perceptron": lambda: neural_network.MLPClassifier((8,), max_iter=20, random_state=0),
}
OTHER_ESTIMATORS = {
    "extra_trees": (lambda: ensemble.ExtraTreesRegressor(**ENSEMBLE_OPTIONS), "multi_output"),
    "boosting": (lambda: ensemble.GradientBoostingRegressor(**ENSEMBLE_OPTIONS), "regression"),
    "isolation": (lambda: ensemble.IsolationForest(n_estimators=3, random_state=0), "regression"),
    "ridge": (linear_model.Ridge, "multi_output"),
    "svr": (lambda: svm.SVR(kernel="sigmoid", gamma=0.05), "regression"),
    "one_class": (svm.OneClassSVM, "regression"),
    "bins": (lambda: preprocessing.KBinsDiscretizer(encode="onehot-dense"), "regression"),
    "pipeline": (
        lambda: pipeline.make_pipeline(
            preprocessing.StandardScaler(),
            preprocessing.Normalizer("l1"),
            feature_selection.SelectKBest(k=3),
            preprocessing.Binarizer(threshold=0.1),
        ),
        "binary",
    ),
}


def convert_estimator(estimator, x, y=None, **options):
    with warnings.catch_warnings(action="ignore"):
        example = None if "initial_types" in options else x[:1]
        opsets = {"": 21, "ai.onnx.ml": 3}
        return skl2onnx.to_onnx(estimator.fit(x, y), example, target_opset=opsets, **options)


class ConvertersTest(parameterized.TestCase):
    def assert_matches_onnxruntime(self, model, x, tolerance=1e-4):
        name = model.graph.input[0].name
        calls = [{name: x[rows]} for rows in (slice(1), slice(37), slice(100, 150))]
        return models.assert_agrees_on_all_feeds(model, calls, tolerance)

    @parameterized.product(name=list(CLASSIFIERS), target=["binary", "strings"])
    def test_classifier_matches_onnxruntime(self, name, target):
        model = convert_estimator(CLASSIFIERS[name](), X, TARGETS[target])
        self.assert_matches_onnxruntime(
            model, X + np.float32(0.05), 1e-3 if name == "svc" else 1e-4
        )

    @parameterized.parameters(*OTHER_ESTIMATORS)
    def test_regressor_or_transformer_matches_onnxruntime(self, name):
        make_estimator, target = OTHER_ESTIMATORS[name]
        self.assert_matches_onnxruntime(
            convert_estimator(make_estimator(), X, TARGETS[target]), X + np.float32(0.05)
        )

    @parameterized.parameters(np.float32, np.float64, np.int64)
    def test_random_forest_runs_on_device_and_matches_sklearn(self, dtype):
        x = (X * 9).astype(dtype)
        forest = ensemble.RandomForestClassifier(**ENSEMBLE_OPTIONS)
        model = convert_estimator(forest, x, TARGETS["multiclass"], options={"zipmap": False})
        session = jaxort.InferenceSession(model)
        self.assertLen(session._loaded.executor.plan.stages, 1)
        self.assertEqual(models.count_device_steps(session)["AggregateTrees"], 1)
        for labels, probabilities in session.run(None, {"X": x}), jax.jit(jaxort.load(model))(x):
            np.testing.assert_allclose(probabilities, forest.predict_proba(x), atol=1e-6)
            np.testing.assert_array_equal(labels, np.argmax(probabilities, 1))

    def test_imputer_pipeline_matches_onnxruntime(self):
        estimator = pipeline.make_pipeline(impute.SimpleImputer(), linear_model.Ridge())
        self.assert_matches_onnxruntime(
            convert_estimator(estimator, X_WITH_NANS, SIGNAL), X_WITH_NANS
        )

    def test_categorical_encoders_match_onnxruntime(self):
        x = np.array(["red", "green", "blue", "new"], object)[RNG.integers(0, 4, (150, 2))]
        known = x[(x != "new").all(1)]
        for encoder in (
            preprocessing.OneHotEncoder(handle_unknown="ignore"),
            preprocessing.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1),
        ):
            types = [("x", data_types.StringTensorType([None, 2]))]
            self.assert_matches_onnxruntime(
                convert_estimator(encoder, known, initial_types=types), x
            )

    def test_tfidf_pipeline_matches_onnxruntime(self):
        words = np.array(["The", "cat", "sat,", "on", "a", "mat.", "dogs", "don't"])
        texts = np.array([" ".join(RNG.choice(words, n % 9)) for n in range(150)], object)
        vectorizer = feature_extraction.text.TfidfVectorizer(ngram_range=(1, 2))
        estimator = pipeline.make_pipeline(vectorizer, linear_model.LogisticRegression())
        types = [("x", data_types.StringTensorType([None, 1]))]
        options = {id(vectorizer): {"locale": "C.UTF-8"}}
        model = convert_estimator(
            estimator, texts, TARGETS["strings"][:150], initial_types=types, options=options
        )
        self.assert_matches_onnxruntime(model, texts[:, None])

    def test_map_input_is_vectorized_and_validated(self):
        rows = [{"a": 1.0, "b": 2.0}, {"c": 3.0}]
        map_type = data_types.DictionaryType(
            data_types.StringTensorType([1]), data_types.FloatTensorType([1])
        )
        model = convert_estimator(
            feature_extraction.DictVectorizer(), rows, initial_types=[("x", map_type)]
        )
        session = jaxort.InferenceSession(model)
        self.assertEqual(session.get_inputs()[0].type, "map(string,tensor(float))")
        (y,) = session.run(None, {"x": {"c": 0.5, "a": 4, "other": 7.0}})
        models.assert_close(y, np.float32([[4, 0, 0.5]]))
        with self.assertRaisesRegex(jaxort.errors.InvalidArgument, "'x' must hold str"):
            session.run(None, {"x": {1: 0.5}})

    def test_map_outputs_hold_python_floats(self):
        model = convert_estimator(linear_model.LogisticRegression(), X, TARGETS["strings"])
        session = jaxort.InferenceSession(model)
        self.assertEqual(session.get_outputs()[1].type, "seq(map(string,tensor(float)))")
        for _, (row,) in session.run(None, {"X": X[:1]}), jaxort.load(model)(X[:1]):
            self.assertEqual(
                {key: type(p) for key, p in row.items()},
                dict.fromkeys(["high", "low", "mid"], float),
            )

    @parameterized.product(
        library=["lightgbm", "xgboost"], target=["regression", "binary", "multiclass"]
    )
    def test_boosted_model_matches_library_prediction(self, library, target):
        y = (
            TARGETS[target]
            if target == "regression"
            else np.unique(TARGETS[target], return_inverse=True)[1]
        )
        x, task = (
            np.c_[X_WITH_NANS, np.floor(SIGNAL * 2) % 5].astype(np.float32),
            "Regressor" if target == "regression" else "Classifier",
        )
        with warnings.catch_warnings(action="ignore"):
            if library == "lightgbm":
                estimator = getattr(lightgbm, f"LGBM{task}")(
                    **ENSEMBLE_OPTIONS, verbose=-1, min_data_per_group=5, n_jobs=1
                )
                estimator.fit(x, y, categorical_feature=[6])
            else:
                estimator = getattr(xgboost, f"XGB{task}")(**ENSEMBLE_OPTIONS, n_jobs=1).fit(x, y)
            convert = getattr(onnxmltools, f"convert_{library}")
            model = convert(estimator, initial_types=[("x", tool_types.FloatTensorType([None, 7]))])
            expected = estimator.predict(x)
        for output in model.graph.output:  # The converter declares a label count of 1.
            if output.type.HasField("tensor_type"):
                output.type.tensor_type.ClearField("shape")
        session = self.assert_matches_onnxruntime(model, x)
        np.testing.assert_allclose(session.run(None, {"x": x})[0].ravel(), expected, atol=1e-4)
