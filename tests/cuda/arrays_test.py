import ml_dtypes
import numpy as np
from absl.testing import parameterized

from jaxort import OrtValue, errors
from jaxort.cuda import dlpack, driver
from jaxort.cuda.arrays import CudaArray
from tests import models
from tests.cuda import gpu


class ArraysTest(gpu.GpuTestCase):
    def test_copies_between_any_paddings_keep_the_data(self):
        rng = np.random.default_rng(0)
        for _ in range(200):
            shape = rng.choice([0, 1, 2, 3], rng.integers(5), p=[0.04, 0.32, 0.32, 0.32])
            x = models.sample_array(rng, shape, rng.choice(["i1", "f2", "f8"]))
            array = CudaArray.from_numpy(driver.get_context(0), x)
            for _ in range(2):
                array = array.copy(tuple((shape + rng.choice([0, 0, 2], len(shape))).tolist()))
            np.testing.assert_array_equal(np.asarray(array.copy()), x, strict=True)

    @parameterized.parameters(np.bool_, np.int64, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn)
    def test_dlpack_round_trip_shares_and_retains_the_memory(self, dtype):
        x = np.arange(6).reshape(2, 3).astype(dtype)
        value = gpu.upload_array(x)
        address, shared = value.data_ptr(), OrtValue.from_dlpack(value)
        del value
        self.assertNotEqual(gpu.upload_array(np.zeros_like(x)).data_ptr(), address)
        self.assertEqual((shared.data_ptr(), shared.device_name()), (address, "cuda"))
        np.testing.assert_array_equal(shared.numpy(), x, strict=True)

    @parameterized.parameters(dlpack.CPU_DEVICE_TYPE, dlpack.CUDA_DEVICE_TYPE)
    def test_non_contiguous_dlpack_tensor_is_rejected(self, device_type):
        class Tensor:
            def __init__(self, x):
                self.x = x

            def __dlpack__(self, stream=None, **options):
                return self.x.__dlpack__(**options)

            def __dlpack_device__(self):
                return device_type, 0

        x = np.zeros((4, 6), np.float32)
        for view in x.T, x[:, ::2], x[:, :3]:
            with self.assertRaisesRegex(errors.InvalidArgument, "must be contiguous"):
                OrtValue.from_dlpack(Tensor(view))
        self.assertEqual(OrtValue.from_dlpack(Tensor(x[::4])).shape(), [1, 6])
