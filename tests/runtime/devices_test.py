"""Tests with several CPU devices, in subprocesses, since the count is fixed when JAX starts."""

from absl.testing import absltest

from tests import models

PRELUDE = """
    import jax
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    import numpy as np, jaxort
    from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
    from tests import models
    rng = np.random.default_rng(0)
    w, v = models.sample_array(rng, (64, 3, 3)), models.sample_array(rng, (128, 512)) / 9
    body = "a = Conv(x, w)  b = Relu(a)  c = Flatten(b)  d = MatMul(c, v)"
    def make_model(last):
        return models.parse_model(f"(float[N, 3, 4] x) => (y) {{ {body}  {last} }}", w=w, v=v)
    independent = make_model("y = Tanh(d)")
    coupled = make_model("e = Softmax<axis = 0>(d)  m = ReduceMean(d)  y = Add(e, m)")
    batch = lambda n: models.sample_array(rng, (n, 3, 4))
    def check(y, model, x):
        models.assert_close(y, models.run_onnxruntime(model, {"x": x})[0], 1e-4)
"""


class DevicesTest(absltest.TestCase):
    def test_any_batch_size_matches_single_device(self):
        models.run_python(f"""{PRELUDE}
    for devices in jax.devices(), jax.devices()[1:], jax.devices()[2:3]:
        session = jaxort.InferenceSession(coupled, devices=devices)
        model = jaxort.load(coupled, devices=devices)
        with models.use_poisoned_padding():
            for x in map(batch, (7, 8, 1, 13)):
                check(session.run(None, dict(x=x))[0], coupled, x)
        jitted = jax.jit(lambda m, x: m(x))(model, x)
        for y in model(x), model(jax.numpy.array(x)), jitted, model.apply(model.params, x):
            check(y, coupled, x)
            assert y.devices() == set(devices), (y.devices(), devices)
        if len(devices) == 4:  # Each device multiplies two of the seven rows.
            assert "f32[2,512]" in models.get_executables(session)[0].as_text()
        """)

    def test_shard_map_keeps_the_kernels(self):
        models.run_python(f"""{PRELUDE}
    model, x = jaxort.load(independent), batch(8)
    mesh = jax.make_mesh((4,), ("rows",), (AxisType.Auto,))
    specs = dict(in_specs=(P(), P("rows")), out_specs=P("rows"))
    run = jax.jit(jax.shard_map(lambda m, x: m(x), mesh=mesh, **specs))
    check(run(model, x), independent, x)
    assert models.count_kernel_calls(run.lower(model, x).as_text()) == 2
    gradient = jax.grad(lambda x: run(model, x).sum())(x)
    models.assert_close(gradient, jax.grad(lambda x: model(x).sum())(x), 1e-4)
        """)

    def test_sharded_weights_are_never_gathered(self):
        models.run_python(f"""{PRELUDE}
    x = batch(8)
    for kind in AxisType.Auto, AxisType.Explicit:
        model, mesh = jaxort.load(independent), jax.make_mesh((4,), ("part",), (kind,))
        specs = dict(w=P("part"), v=P(None, "part"))
        params = model.sharded_params(lambda name, shape: NamedSharding(mesh, specs[name]))
        check(model.apply(params, x), independent, x)
        train = jax.jit(jax.grad(lambda p: model.apply(p, x).sum()))
        for function in jax.jit(lambda p: model.apply(p, x)), train:
            text = function.lower(params).compile().as_text()
            assert "f32[128,128]" in text and "[128,512]" not in text and "[512,128]" not in text
        gradients = train(params)
        assert gradients["v"].sharding.spec == specs["v"]
        assert max(s.data.size for a in jax.live_arrays() for s in a.addressable_shards) < v.size
    model.save(path := {self.create_tempfile().full_path!r}, params)
    check(jaxort.load(path)(x), independent, x)
    check(model(x), independent, x)
    jaxort.host_resources.get_host_memory_bytes, before = lambda: v.nbytes, len(jax.live_arrays())
    too_large = jaxort.load(independent)
    assert len(jax.live_arrays()) == before
        """)

    def test_invalid_devices_raise(self):
        with self.assertRaisesRegex(ValueError, "devices must be a list"):
            models.create_session(
                models.parse_model("(float[1] x) => (y) { y = Neg(x) }"), devices=[0, 1]
            )
