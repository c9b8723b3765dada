"""OrtValue and IOBinding."""

import ctypes
from unittest import mock

import jax
import numpy as np
from absl.testing import parameterized

import jaxort
from jaxort import OrtValue, errors
from jaxort.addresses import view_host_memory
from jaxort.cuda import arrays, driver
from jaxort.ort import providers
from jaxort.shapes import padding
from tests import models
from tests.cuda import gpu

STEP_GRAPH = """(float[N, 2] past, float[1, 2] new) => (present, total, float[1, 2] new) {
    present = Concat<axis = 0>(past, new)  total = ReduceSum<keepdims = 0>(present)
}"""
ONES = np.ones((1, 2), np.float32)


def create_step_session(provider=providers.CPU):
    return jaxort.InferenceSession(
        models.parse_model(STEP_GRAPH),
        providers=[(provider, {"cudnn_conv_algo_search": "DEFAULT"})],
    )


class OrtValueTest(parameterized.TestCase):
    def test_cpu_value_shares_array_memory(self):
        x = np.zeros((2, 3), np.int64)
        value = OrtValue.ortvalue_from_numpy(x)
        value.update_inplace(x + 2**40)
        self.assertEqual((x.min(), value.data_ptr()), (2**40, x.ctypes.data))
        np.from_dlpack(OrtValue.from_dlpack(value))[0, 0] = 5
        self.assertEqual(value.numpy()[0, 0], 5)
        properties = (
            value.shape(),
            value.data_type(),
            value.element_type(),
            value.tensor_size_in_bytes(),
        )
        self.assertEqual(
            (*properties, value.device_name()), ([2, 3], "tensor(int64)", 7, 48, "cpu")
        )

    def test_int64_jax_feed_is_not_truncated(self):
        model = models.parse_model("(int64[2] x) => (y) { y = Neg(x) }")
        with jax.enable_x64(True):
            x = jax.device_put(np.array([2**40, 1]), jax.devices("cpu")[0])
        for options in {"providers": [providers.CPU]}, {"devices": jax.devices("cpu")[:1]}:
            (y,) = jaxort.InferenceSession(model, **options).run_with_ort_values(None, {"x": x})
            models.assert_close(y.numpy(), np.array([-(2**40), -1]))

    def test_onnx_element_type_codes(self):
        self.assertEqual(
            OrtValue.ortvalue_from_shape_and_type([1], 16).data_type(), "tensor(bfloat16)"
        )
        value = OrtValue.ortvalue_from_numpy_with_onnx_type(np.uint16([0x3F80]), 16)
        self.assertEqual(float(value.numpy()[0]), 1)
        narrow = jax.device_put(value.numpy(), jax.devices("cpu")[0])
        self.assertEqual(OrtValue.from_dlpack(narrow).data_type(), "tensor(bfloat16)")

    def test_write_through_result_pointer_persists(self):
        session, past = create_step_session(), OrtValue.ortvalue_from_numpy(ONES)
        for _ in range(3):
            (past,) = session.run_with_ort_values(["present"], {"past": past, "new": ONES})
        ctypes.c_float.from_address(past.data_ptr()).value = 100
        self.assertEqual(session.run(["total"], {"past": past, "new": ONES})[0], 109)

    def test_results_do_not_alias_feeds(self):
        session, new = create_step_session(), ONES.copy()
        *_, passthrough = session.run_with_ort_values(None, {"past": ONES, "new": new})
        new += 1
        self.assertEqual(passthrough.numpy().tolist(), [[1, 1]])
        large = jax.numpy.ones(10**5)
        identity_session = jaxort.InferenceSession(
            models.parse_model("(float[N] x) => (float[N] x) {}")
        )
        identity_session.run(None, {"x": large})[0][0] = 7
        self.assertEqual(large[0], 1)

    def test_device_cache_is_not_copied_to_host(self):
        self.enter_context(mock.patch.object(padding, "_is_on_accelerator", lambda _: True))
        session, past = create_step_session(), OrtValue.ortvalue_from_numpy(ONES)
        for step in range(70):
            if step == 2:  # The first two steps compile exact-shape programs.
                self.enter_context(mock.patch.object(padding.PaddedArray, "__array__", None))
                compilations = self.enter_context(models.record_compilations())
            past, total, _ = session.run_with_ort_values(None, {"past": past, "new": ONES})
            self.assertEqual(total.numpy(), 2 * step + 4)
        self.assertLess(len(compilations), 20)

    def test_invalid_arguments_raise(self):
        with self.assertRaisesRegex(errors.InvalidArgument, "no device cuda:7"):
            OrtValue.ortvalue_from_numpy(ONES, "cuda", 7)
        with self.assertRaisesRegex(errors.InvalidArgument, r"float32\[2\] does not fit"):
            OrtValue.ortvalue_from_numpy(ONES).update_inplace(ONES[0])
        with self.assertRaisesRegex(errors.InvalidArgument, "'past' must be tensor.float"):
            create_step_session().run(
                None, {"past": OrtValue.ortvalue_from_numpy(np.ones((1, 2))), "new": ONES}
            )


def read_floats(address, count, device):
    """Returns the float32 elements at an address."""
    if device == "cpu":
        return view_host_memory(address, (count,), np.dtype("f"))
    return np.asarray(
        arrays.CudaArray(driver.get_context(0), address, np.dtype("f"), *[(count,)] * 2)
    )


class BindingTest(gpu.GpuTestCase):
    @parameterized.product(device=["cpu", "cuda"], provider=[providers.CPU, providers.CUDA])
    def test_pointers_are_read_and_written_in_each_run(self, device, provider):
        session = create_step_session(provider)
        memory = OrtValue.ortvalue_from_numpy(np.ones((9, 2), np.float32), device)
        total = OrtValue.ortvalue_from_shape_and_type([], np.float32, device)
        binding = jaxort.IOBinding(session)
        binding.bind_cpu_input("new", ONES * 3)
        binding.bind_output("total", device, 0, np.float32, [], total.data_ptr())
        for row_count in range(1, 8):  # `present` overwrites `past`.
            binding.bind_input("past", device, 0, 1, [row_count, 2], memory.data_ptr())
            binding.bind_output("present", device, 0, 1, [row_count + 1, 2], memory.data_ptr())
            session.run_with_iobinding(binding)
            self.assertEqual(total.numpy(), 2 + 6 * row_count)
        self.assertEqual(memory.numpy()[:, 0].tolist(), [1, *[3] * 7, 1])
        self.assertEqual([y.shape for y in binding.copy_outputs_to_cpu()], [(), (8, 2)])

    @parameterized.product(device=["cpu", "cuda"], provider=[providers.CPU, providers.CUDA])
    def test_bound_value_keeps_address(self, device, provider):
        session = create_step_session(provider)
        target = OrtValue.ortvalue_from_shape_and_type([2, 2], "f", device)
        address, binding = target.data_ptr(), session.io_binding()
        binding.bind_ortvalue_input(
            "past", past := OrtValue.ortvalue_from_numpy(ONES.copy(), device)
        )
        binding.bind_cpu_input("new", ONES)
        binding.bind_ortvalue_output("present", target)
        past.update_inplace(ONES * 5)
        session.run_with_iobinding(binding)
        self.assertEqual(read_floats(address, 4, device).tolist(), [5, 5, 1, 1])
        self.assertEqual(binding.get_outputs(), [target])

    def test_output_without_pointer_is_allocated_in_each_run(self):
        session, outputs = create_step_session(), []
        binding = session.io_binding()
        binding.bind_cpu_input("past", ONES)
        binding.bind_cpu_input("new", ONES)
        binding.bind_output("present")
        for _ in range(3):
            session.run_with_iobinding(binding)
            outputs += binding.get_outputs()
            binding.bind_ortvalue_input("past", outputs[-1])
        self.assertEqual([len(y.numpy()) for y in outputs], [2, 3, 4])

    def test_shape_mismatch_writes_no_output(self):
        session, total = create_step_session(), np.zeros((), np.float32)
        binding = session.io_binding()
        binding.bind_cpu_input("past", ONES)
        binding.bind_cpu_input("new", ONES)
        binding.bind_ortvalue_output("total", OrtValue.ortvalue_from_numpy(total))
        binding.bind_ortvalue_output("present", OrtValue.ortvalue_from_numpy(ONES))
        with self.assertRaisesRegex(errors.InvalidArgument, r"\[2, 2\] does not fit.*'present'"):
            session.run_with_iobinding(binding)
        self.assertEqual(total, 0)

    def test_invalid_bindings_raise(self):
        session = create_step_session()
        binding = session.io_binding()
        for error, message, call in (
            (errors.InvalidArgument, "no 'pas'", lambda: binding.bind_cpu_input("pas", ONES)),
            (errors.InvalidArgument, "no 'past'", lambda: binding.bind_output("past")),
            (
                errors.InvalidArgument,
                "at 0x0",
                lambda: binding.bind_input("new", "cpu", 0, 1, [1], 0),
            ),
            (
                errors.InvalidArgument,
                "none of the outputs",
                lambda: session.run_with_iobinding(binding),
            ),
            (errors.Fail, "no outputs yet", binding.get_outputs),
        ):
            self.assertRaisesRegex(error, message, call)
