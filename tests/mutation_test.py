"""A randomly mutated model must either run or raise one of jaxort's errors.

`MUTATION_ROUNDS=50` runs more mutations.
"""

import contextlib
import os
import warnings
import zlib

import numpy as np
import onnx
from absl.testing import parameterized

import jaxort
from tests import models
from tests.ops import differential_test, input_generators
from tests.ops.microsoft import tools_test
from tests.ops.ml import trees_test

ROUNDS = int(os.environ.get("MUTATION_ROUNDS", 1))
EDGE_VALUES = [0, -1, 1, 2, 3, -7, 17, 300, 2**31, 2**40, 2**63 - 1, -(2**63)]
KERNEL_OP_TYPES = [
    *("Attention", "AveragePool", "Conv", "ConvInteger", "ConvTranspose", "Gemm", "MatMul", "Sum"),
    *("InstanceNormalization", "LayerNormalization", "MatMulInteger", "MaxPool"),
]


def make_seed_models():
    rng = np.random.default_rng(0)
    x = models.sample_array(rng, (3, 64))
    blocks = [x, models.sample_array(rng, (5, 2, 16), np.uint8), models.sample_array(rng, (5, 2))]
    attributes = {"K": 64, "N": 5, "block_size": 32, "bits": 4}
    graph = """(float[2] x) => (y, rows) {
        y, rows = Loop<body = b (int64 i, bool go, float[2] v) => (go_on, w, row) {
            go_on = Less(i, two)  row = Gather(table, i)
            w = If<then_branch = t () => (a) { a = Add(v, row) },
                   else_branch = e () => (b) { b = Neg(v) }>(go_on)
        }>(two, "", x)
    }"""
    return {
        "bert": (tools_test.make_bert_model(), next(tools_test.iter_bert_feeds())),
        "cnn": (tools_test.make_cnn_model(), tools_test.make_cnn_feeds()[0]),
        "loop": (models.parse_model(graph, two=2, table=x[:, :2]), {"x": x[0, :2]}),
        "trees": (
            trees_test.make_tree_model(
                "TreeEnsemble", x, version=5, **trees_test.sample_ensemble(rng, 3, "f")
            ),
            {"x0": x},
        ),
        "blocks": models.make_node_model(
            "MatMulNBits", blocks, fed=[0], domain="com.microsoft", **attributes
        ),
    }


def choose_option(rng, options):
    return options[rng.integers(len(options))]


def mutate_bytes(rng, model):
    content = bytearray(model.SerializeToString())
    for _ in range(rng.integers(1, 4)):
        content[rng.integers(min(len(content), 2000))] = rng.integers(256)
    return bytes(content)


def mutate_field(rng, model):
    """Changes one number or name anywhere in the graph, or deletes one element of a list."""
    fields, pending = [], [model.graph]
    while pending:
        for field, value in (message := pending.pop()).ListFields():
            items = list(value) if field.is_repeated else [value]
            pending += items * (field.type == field.TYPE_MESSAGE)
            fields += [(message, field)] * (field.name not in ("name", "output", "domain"))
    message, field = choose_option(rng, fields)
    value, number = getattr(message, field.name), choose_option(rng, EDGE_VALUES)
    with contextlib.suppress(AttributeError, TypeError, ValueError):  # Protobuf rejected it.
        if field.name == "raw_data":
            message.raw_data = np.int64(number).tobytes()[: len(value)] + value[8:]
        elif field.name == "op_type":
            message.op_type = choose_option(rng, list(input_generators.GENERATORS))
        elif not field.is_repeated:
            setattr(message, field.name, b"?" if isinstance(value, bytes) else number)
        elif rng.random() < 0.3 or field.type == field.TYPE_MESSAGE:
            del value[rng.integers(len(value))]
        else:
            value[rng.integers(len(value))] = (
                choose_option(rng, ["", *value]) if field.name == "input" else number
            )
    return model.SerializeToString()


def mutate_feed_size(rng, feeds):
    name = choose_option(rng, list(feeds))
    shape = list(feeds[name].shape) or [1]
    shape[rng.integers(len(shape))] = choose_option(rng, [0, 1, 2, 17])
    return feeds | {name: np.resize(feeds[name], shape)}


def run_mutation(rng, model, feeds):
    """Runs one random mutation of `model` or `feeds`, and returns whether it had a result."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    mutation_kind = rng.integers(4)
    if mutation_kind == 0 and feeds:
        source, feeds = models.clear_input_sizes(copy), mutate_feed_size(rng, feeds)
    else:
        source = mutate_bytes(rng, copy) if mutation_kind == 1 else mutate_field(rng, copy)
    try:
        with warnings.catch_warnings(action="ignore"):
            session = jaxort.InferenceSession(source)
            if {x.name for x in session.get_inputs()} == feeds.keys():
                return bool(session.run(None, feeds))
    except jaxort.errors.Error:
        pass
    return False


class MutationTest(parameterized.TestCase):
    @parameterized.named_parameters(
        (name, name, *each) for name, each in make_seed_models().items()
    )
    def test_mutated_models(self, name, model, feeds):
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        outcomes = {run_mutation(rng, model, feeds) for _ in range(25 * ROUNDS)}
        self.assertEqual(outcomes, {False, True})

    @parameterized.parameters(range(4))
    def test_mutated_nodes(self, shard):
        outcomes = set()
        for index, name in enumerate(
            [*input_generators.GENERATORS, *KERNEL_OP_TYPES * 6][shard::4] * ROUNDS
        ):
            rng = np.random.default_rng(seed := [shard, index])
            schema = choose_option(rng, differential_test.list_schemas(name))
            outcomes.add(
                run_mutation(
                    rng,
                    *differential_test.draw_model(
                        schema, seed, 0, choose_option(rng, [None, (0,)])
                    ),
                )
            )
        self.assertEqual(outcomes, {False, True})
