import os
import pickle
import tempfile
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from absl.testing import absltest
from jax.experimental import pallas as pl

import jaxort
from docs import list_operators
from jaxort.ops import registry
from jaxort.runtime import fingerprints
from tests import models


class RegistryTest(absltest.TestCase):
    def test_signatures_cover_every_schema_from_opset_7(self):
        for schema in onnx.defs.get_all_schemas_with_history():
            name, domain = schema.name, schema.domain
            opset = max(schema.since_version, 1 if domain else 7)
            schema = onnx.defs.get_schema(name, opset, domain)
            if name not in ("Constant", "Gradient"):
                operator = registry.find_operator(domain, name, opset)
                parameters = operator.signature.parameters
                self.assertContainsSubset(schema.attributes, parameters, (name, opset))
                inputs = [p for p in parameters.values() if p.kind != p.KEYWORD_ONLY]
                self.assertGreaterEqual(len(inputs), len(schema.inputs), (name, opset))
                for key, attribute in schema.attributes.items():
                    if attribute.default_value.type and parameters[key].default is not None:
                        value = onnx.helper.get_attribute_value(attribute.default_value)
                        value = value.decode() if isinstance(value, bytes) else value
                        value = tuple(value) if isinstance(value, list) else value
                        self.assertAlmostEqual(
                            parameters[key].default, value, 6, (name, opset, key)
                        )

    def test_docs_list_every_operator(self):
        page = list_operators.PAGE.read_text("utf-8")
        self.assertEqual(page, list_operators.update_page(page), "Run `make docs`.")


def make_model(body, **initializers):
    return models.parse_model(f"(float[N] x) => (y) {{ {body} }}", **initializers)


X = np.float32([1, 2, 3])


class RegisterOpTest(absltest.TestCase):
    def setUp(self):
        self.enter_context(mock.patch.dict(registry.OPERATORS))

    def test_supports_attributes_dynamic_shapes_and_grad(self):
        @jaxort.register_op("Centre", domain="custom")
        def centre(x, offset=None, *, config, gain=1.0):
            return (x - x.mean()) * gain * len(config), x.max()

        model = make_model('a, b = custom.Centre<gain = 2.0, config = "ab">(x)  y = Add(a, b)')
        session = jaxort.InferenceSession(model)
        with models.use_poisoned_padding():
            for x in map(np.float32, map(range, range(3, 9))):
                models.assert_close(session.run(None, {"x": x})[0], (x - x.mean()) * 4 + x.max())
        self.assertLen(models.get_executables(session), 2)
        gradient = jax.grad(lambda x: jaxort.load(model)(x).sum())(X)
        models.assert_close(gradient, np.float32([0, 0, 3]))

    def test_operator_can_call_pallas_kernel(self):
        def multiply_by_two(x_ref, y_ref):
            y_ref[...] = x_ref[...] * 2

        @jaxort.register_op("Twice", domain="custom")
        def twice(x):
            return pl.pallas_call(
                multiply_by_two, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True
            )(x)

        session = jaxort.InferenceSession(make_model("y = custom.Twice(x)"))
        for x in (X, X[:2]):
            models.assert_close(session.run(None, {"x": x})[0], x * 2)

    def test_host_input_and_standard_name_in_custom_domain(self):
        jaxort.register_op("Identity", domain="custom", host=["n"])(lambda x, n: jnp.tile(x, n))
        session = jaxort.InferenceSession(
            make_model("a = custom.Identity(x, n)  y = Neg(a)", n=[2])
        )
        self.assertEqual(session.run(None, {"x": X})[0].tolist(), [-1, -2, -3] * 2)

    def test_redefinition_does_not_hit_stale_disk_cache(self):
        directory = self.enter_context(tempfile.TemporaryDirectory())
        self.enter_context(
            mock.patch.dict(os.environ, JAXORT_CACHE_DIR=directory, JAXORT_CACHE_MB="9")
        )
        sessions = []
        for function in (jnp.negative, jnp.square):
            jaxort.register_op("UserOp", domain="custom")(lambda x, *, f=function: f(x))
            sessions.append(jaxort.InferenceSession(make_model("y = custom.UserOp(x)")))
        results = [session.run(None, {"x": X})[0].tolist() for session in sessions]
        self.assertEqual(results, [[-1, -2, -3], [1, 4, 9]])

    def test_invalid_definitions_raise(self):
        with self.assertRaisesRegex(jaxort.errors.InvalidArgument, "its own Relu"):
            jaxort.register_op("Relu")(jnp.abs)
        with self.assertRaisesRegex(jaxort.errors.InvalidArgument, r"host names \['n'\]"):
            jaxort.register_op("UserOp", host=["n"])(lambda x: x)
        jaxort.register_op("UserOp", domain="custom")(lambda x: x.missing_attribute)
        with self.assertRaisesRegex(jaxort.errors.Fail, "'n'.*UserOp.*missing_attribute"):
            jaxort.InferenceSession(make_model("[n] y = custom.UserOp(x)")).run(None, {"x": X})


class PicklingTest(absltest.TestCase):
    def test_operator_that_is_unpickled_before_the_catalog_keeps_its_schema(self):
        expected = [each for versions in registry.OPERATORS.values() for each in versions]
        with mock.patch.dict(registry.OPERATORS, clear=True):
            actual = pickle.loads(pickle.dumps(expected))
        for restored, original in zip(actual, expected, strict=True):
            self.assertIsNot(restored, original)
            self.assertEqual(str(restored.signature), str(original.signature))
            self.assertEqual(fingerprints.hash_value(restored), fingerprints.hash_value(original))
