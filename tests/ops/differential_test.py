"""Compares seeded random nodes, in every version, with onnxruntime and `onnx.reference`.

An operator's last two nodes also run with new sizes and with constant inputs.
`DIFFERENTIAL_ROUNDS=20` draws more nodes, and does that for all of them.
"""

import os
import re
import warnings
import zlib

import numpy as np
import onnx
import onnx.reference
from absl.testing import parameterized

from jaxort.ops import registry
from tests import models
from tests.ops import input_generators

ROUNDS = int(os.environ.get("DIFFERENTIAL_ROUNDS", 1))
REFERENCE, RUNTIME = "onnx.reference", "onnxruntime"

# Where an oracle deviates from the specification: the operators, a pattern that matches the
# affected cases, and the deviation.
KNOWN_DEVIATIONS = {
    REFERENCE: [
        ("Hardmax LogSoftmax Softmax", "opset (7|11) ", "does not flatten"),
        ("Unsqueeze", "opset (7|11) ", "inserts its axes one by one"),
        ("OneHot", "'x0': 'b?float", "does not truncate the indices"),
        ("OneHot", "opset 9 ", "wraps indices around"),
        ("ConvTranspose", "group: int = [23]", "misplaces the groups' bias"),
        ("ConvTranspose", "SAME", "pads by a negative amount"),
        ("MaxPool", "SAME", "miscounts and misplaces the windows"),
        ("MaxPool", "storage_order: int = 1", "leaves the batch out of its indices"),
        ("AveragePool LpPool", "ceil_mode: int = 1", "miscounts the last window"),
        ("GridSample", "cubic.*border", "clamps the point as well as its neighbours"),
        ("ReduceSumSquare", "'x0': 'u?int32", "widens the result"),
        ("RoiAlign", "opset 10 ", "shifts by half a pixel, as only opset 16 does"),
        ("BatchNormalization", "opset 9 ", "always runs in training mode"),
        ("GRU LSTM RNN", "'x4'", "ignores sequence_lens"),
        ("StringSplit", "delimiter", "finds a substring in the empty string"),
        ("StringSplit", "maxsplit", "keeps the white space at the end"),
        ("StringNormalizer", "", "splits at spaces, and drops empty strings"),
        ("TfIdfVectorizer", "weights", "takes the weights in the columns' order"),
    ],
    RUNTIME: [
        ("AveragePool LpPool MaxPool", "SAME.*dilations", "pads as if nothing were dilated"),
        ("ConvTranspose", "SAME", "returns fewer elements than input times stride"),
        ("Attention", "is_causal: int = 1.*'x4'", "lets a single query attend to later keys"),
        (
            "DFT",
            "inverse: int = 1, onesided: int = 1.*'x1'",
            "misreads a spectrum of another length",
        ),
        ("Col2Im", r"'x1': 'int64\(3", "misplaces three axes"),
    ],
}

# The largest fraction of an operator's calls that both oracles may fail to run. With the default
# seeds it is 0 for the operators that are not listed. Further seeds hit more unsupported cases.
MAX_ORACLE_FAILURE_RATES = {
    "Cast": 0.1,  # Neither converts strings to float8.
    "CastLike": 0.3,
    "LpPool": 0.3,  # onnxruntime lacks float64, and onnx.reference fails on negative SAME padding.
    "MaxRoiPool": 0.8,  # Only onnxruntime implements it, and only for float32.
    "ReduceLogSum": 0.1,  # Neither supports all integer types.
}
BASE_ORACLE_FAILURE_RATE = 0 if ROUNDS == 1 else 0.5

# These operators have no input generator, because other tests cover them.
TESTED_SEPARATELY = """
    Bernoulli BitCast ConcatFromSequence DequantizePacked If ImageDecoder Loop Multinomial
    NonMaxSuppression Optional OptionalGetElement OptionalHasElement QLinearConv QLinearMatMul
    RandomNormal RandomNormalLike RandomUniform RandomUniformLike Scan SequenceAt SequenceConstruct
    SequenceEmpty SequenceErase SequenceInsert SequenceLength SequenceMap SplitToSequence
"""


def list_schemas(name):
    opsets = range(7, onnx.defs.onnx_opset_version() + 1)
    schemas = [onnx.defs.get_schema(name, n) for n in opsets if onnx.defs.has(name, n)]
    return list({s.since_version: s for s in schemas if not s.deprecated}.values())


def draw_model(schema, seed, call_index, fed=None, dtype=None):
    """Returns a model that accepts any input sizes, and its feeds."""
    data_input = schema.inputs[schema.name == "Where"]
    types = [
        each for each in input_generators.parse_tensor_dtypes(data_input.types) if each.kind != "c"
    ]
    rng = np.random.default_rng(seed)
    use_float32 = np.dtype(np.float32) in types and rng.random() < 0.5
    sampler = input_generators.NodeSampler(
        seed,
        call_index,
        schema,
        dtype or (np.float32 if use_float32 else types[rng.integers(len(types))]),
    )
    inputs, attributes = input_generators.GENERATORS[schema.name](sampler)
    while inputs[-1] is None:
        inputs.pop()
    attributes = {name: value for name, value in attributes.items() if name in schema.attributes}
    opset = max(schema.since_version, 7)
    model, feeds = models.make_node_model(
        schema.name, inputs, fed=fed, opset=opset, outputs=sampler.output_count, **attributes
    )
    return models.clear_input_sizes(model), feeds


def run_oracles(model, feeds):
    """Returns the outputs of each oracle that ran `model`, and the error of each that failed."""
    outputs, errors = {}, {}
    for name, run in {
        RUNTIME: lambda: models.run_onnxruntime(model, feeds),
        REFERENCE: lambda: onnx.reference.ReferenceEvaluator(model).run(None, feeds),
    }.items():
        try:
            with warnings.catch_warnings(action="ignore"):
                outputs[name] = [np.asarray(y) for y in run()]
        except Exception as error:
            errors[name] = repr(error)
    return outputs, errors


def describe_mismatch(results, expected_results):
    for actual, expected in zip(results, expected_results, strict=True):
        if "float8" in actual.dtype.name and expected.dtype == np.uint8:  # onnxruntime's encoding.
            expected = expected.view(actual.dtype)
        if actual.shape != expected.shape or (
            actual.dtype != expected.dtype and expected.dtype.kind != "U"
        ):
            return f"{actual.dtype}{actual.shape} instead of {expected.dtype}{expected.shape}"
        if "float" not in actual.dtype.name:
            is_close = actual == expected
        else:
            tolerance = {"bfloat16": 0.06, "float16": 0.01}.get(actual.dtype.name, 1e-4)
            actual, expected = actual.astype(float), expected.astype(float)
            scale = abs(expected[np.isfinite(expected)]).max(initial=0.1)
            is_close = np.isclose(actual, expected, tolerance, tolerance * scale, equal_nan=True)
        if not np.all(is_close):
            return f"{actual[~is_close][:4]} instead of {expected[~is_close][:4]}"
    return None


class DifferentialTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.call_count = self.confirmed_count = 0
        self.oracle_failures = []  # The calls that no oracle could run, with the errors.

    def test_every_operator_has_input_generator(self):
        standard = [
            name for domain, name in registry.OPERATORS if not domain and onnx.defs.has(name)
        ]
        self.assertCountEqual(standard, [*input_generators.GENERATORS, *TESTED_SEPARATELY.split()])

    @parameterized.named_parameters((name, name) for name in input_generators.GENERATORS)
    def test_matches_oracles(self, name):
        schemas = list_schemas(name)
        indices = range(ROUNDS * max(len(schemas), 2))
        for index in indices:
            is_exhaustive = ROUNDS > 1 or index in indices[-2:]
            schema, seed = schemas[index % len(schemas)], [zlib.crc32(name.encode()), index]
            model, feeds = draw_model(schema, seed, 0)
            session = models.create_session(model)
            with models.use_poisoned_padding():
                for call_index in range(3 if is_exhaustive else 1):
                    self.assert_matches_oracles(
                        name, session, model, draw_model(schema, seed, call_index)[1]
                    )
            for fed in [(0,), ()][len(feeds) == 1 :] if is_exhaustive else []:
                model, feeds = draw_model(schema, seed, 0, fed)
                self.assert_matches_oracles(name, models.create_session(model), model, feeds)
        max_rate = max(MAX_ORACLE_FAILURE_RATES.get(name, 0), BASE_ORACLE_FAILURE_RATE)
        self.assertLessEqual(
            len(self.oracle_failures), max_rate * self.call_count, "\n".join(self.oracle_failures)
        )
        self.assertGreater(self.confirmed_count, 0)

    def assert_matches_oracles(self, name, session, model, feeds):
        """Asserts that each oracle that can run `model` agrees, except for its known deviations."""

        constants = {x.name: onnx.numpy_helper.to_array(x) for x in model.graph.initializer}
        shapes = {key: f"{x.dtype}{x.shape}" for key, x in (constants | feeds).items()}
        node = onnx.printer.to_text(model.graph.node[0])
        case = f"{node} opset {model.opset_import[0].version} {shapes}"
        expected, errors = run_oracles(model, feeds)
        self.call_count += 1
        if not expected:
            self.oracle_failures.append(f"{case}: {errors}")
            return
        try:
            results = session.run(None, feeds)
        except Exception as error:
            raise AssertionError(f"{case}: {error!r}") from error
        differences = {oracle: describe_mismatch(results, ys) for oracle, ys in expected.items()}
        mismatched = {oracle for oracle, text in differences.items() if text}
        known_mismatched = {
            oracle
            for oracle, deviations in KNOWN_DEVIATIONS.items()
            for names, pattern, _ in deviations
            if name in names.split() and re.search(pattern, case)
        }
        self.assertEmpty(mismatched - known_mismatched, f"{case}: {differences}")
        self.confirmed_count += len(mismatched) < len(expected)
