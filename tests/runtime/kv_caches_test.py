import concurrent.futures
import functools
import mmap

import numpy as np
import onnx
import onnxruntime
from absl.testing import parameterized

import jaxort
from jaxort import errors
from jaxort.runtime import kv_caches
from tests import models

MODES = ("background", "blocking")
CACHE_NAMES = ("k0", "v0", "k1", "v1")
HEAD_SIZE = 16


@functools.cache
def make_decoder(window=-1):
    """Two layers, of which the second has separate projections and reads the first's output."""
    inputs, outputs = (
        ", ".join(f"float[B, 2, {length}, D] {prefix}{name}" for name in CACHE_NAMES)
        for prefix, length in (("", "P"), ("new_", "T"))
    )
    attributes = f"num_heads=4, kv_num_heads=2, do_rotary=1, local_window_size={window}"
    model = onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["": 17, "com.microsoft": 1]>
        decoder (float[B, S, 128] x, int64[B, T] mask, {inputs}) => (float[B, S, 64] y, {outputs})
            <int64[1] axes = {{1}}, int64 one = {{1}}, int64[3] parts = {{64, 32, 32}}> {{
            count = ReduceSum<keepdims=0>(mask, axes)
            last = Sub(count, one)
            lengths = Cast<to=6>(last)
            shape = Shape(mask)
            size = Gather(shape, one)
            total = Cast<to=6>(size)
            h, new_k0, new_v0 = com.microsoft.GroupQueryAttention<{attributes}>(
                x, , , k0, v0, lengths, total, cos, sin)
            q, k, v = Split<axis=2>(x, parts)
            sum = Add(q, h)
            y, new_k1, new_v1 = com.microsoft.GroupQueryAttention<{attributes}>(
                sum, k, v, k1, v1, lengths, total, cos, sin)
        }}"""
    )
    angles = np.random.default_rng(0).uniform(0, 6, (400, HEAD_SIZE // 2)).astype(np.float32)
    for name, table in ("cos", np.cos(angles)), ("sin", np.sin(angles)):
        model.graph.initializer.append(onnx.numpy_helper.from_array(table, name))
    return model.SerializeToString()


def create_session(mode, window=-1):
    providers = ["CPUExecutionProvider"]
    return jaxort.InferenceSession(make_decoder(window), providers=providers, compilation=mode)


@functools.cache
def get_session(mode, window=-1):
    if mode == "onnxruntime":
        return onnxruntime.InferenceSession(make_decoder(window))
    return create_session(mode, window)


def make_cache(length, batch=1):
    shape = 4, batch, 2, length, HEAD_SIZE
    return list(models.sample_array(np.random.default_rng(length), shape))


def make_feeds(token_count, total_length, cache, batch=1, seed=0):
    x = models.sample_array(np.random.default_rng([seed, total_length]), (batch, token_count, 128))
    mask = np.ones((batch, total_length), np.int64)
    return {"x": x, "mask": mask, **dict(zip(CACHE_NAMES, cache, strict=True))}


def to_ort_values(feeds):
    convert = jaxort.OrtValue.ortvalue_from_numpy
    return {name: convert(x) if isinstance(x, np.ndarray) else x for name, x in feeds.items()}


def run_step(mode, token_count, total_length, cache, seed=0):
    """Returns the OrtValues of a step, after comparing them with onnxruntime's results."""
    feeds = to_ort_values(make_feeds(token_count, total_length, cache, seed=seed))
    actual = get_session(mode).run_with_ort_values(None, feeds)
    arrays = {name: x._copy_to_host() for name, x in feeds.items()}
    arrays |= {name: arrays[name][:, :, : total_length - token_count] for name in CACHE_NAMES}
    assert_all_close(
        [y._copy_to_host() for y in actual], get_session("onnxruntime").run(None, arrays)
    )
    return actual[1:]


def assert_all_close(actual, expected):
    for x, y in zip(actual, expected, strict=True):
        np.testing.assert_allclose(x, y, 1e-4, 1e-5)


def shares_buffer(a, b):
    return np.shares_memory(a[0]._content, b[0]._content)


def bind_all(session, feeds, destinations):
    binding = session.io_binding()
    for name, x in to_ort_values(feeds).items():
        binding.bind_ortvalue_input(name, x)
    binding.bind_output("y")
    for name, x in zip(CACHE_NAMES, destinations, strict=True):
        binding.bind_ortvalue_output(f"new_{name}", jaxort.OrtValue.ortvalue_from_numpy(x))
    return binding


class KvCachesTest(parameterized.TestCase):
    @parameterized.product(mode=MODES, window=(-1, 40))
    def test_run_returns_new_arrays(self, mode, window):
        cache, length = make_cache(0), 0
        for token_count in 90, 1, 1, 5:
            feeds = make_feeds(token_count, length := length + token_count, cache)
            _, *cache = actual = get_session(mode, window).run(None, feeds)
            assert_all_close(actual, get_session("onnxruntime", window).run(None, feeds))
            for y in actual:
                self.assertTrue(y.flags.c_contiguous and y.flags.writeable)
                self.assertFalse(any(np.shares_memory(x, y) for x in feeds.values()))

    @parameterized.parameters(*MODES)
    def test_rows_of_a_batch_have_their_own_lengths(self, mode):
        feeds = make_feeds(1, 41, [np.asfortranarray(x) for x in make_cache(40, 3)], batch=3)
        feeds["mask"][1, 7:] = feeds["mask"][2, 1:] = 0
        assert_all_close(*(get_session(m).run(None, feeds) for m in (mode, "onnxruntime")))

    def test_one_program_serves_every_length(self):
        session = create_session("blocking")
        for length in 1, 30, 300:
            session.run(None, make_feeds(1, length + 1, make_cache(length)))
        (programs,) = session._loaded.executor.program_caches.values()
        self.assertLen(list(programs), 1)

    def test_one_trace_serves_every_prompt(self):
        session = create_session("background")
        with self.assertLogs("jaxort", "INFO") as logs:
            for token_count, length in (7, 0), (1, 7), (20, 8):
                session.run(None, make_feeds(token_count, length + token_count, make_cache(length)))
        self.assertLen([line for line in logs.output if "Traced" in line], 1)

    @parameterized.parameters(*MODES)
    def test_ort_values_grow_in_place_until_the_buffer_is_full(self, mode):
        first = run_step(mode, 1, 3, make_cache(2))
        second = run_step(mode, 1, 4, first)
        third = run_step(mode, 300, 304, second)
        self.assertTrue(shares_buffer(first, second))
        self.assertFalse(shares_buffer(second, third))

    @parameterized.parameters(*MODES)
    def test_held_values_never_change(self, mode):
        past = run_step(mode, 1, 6, make_cache(5))
        first = run_step(mode, 1, 7, past)
        expected = [x._copy_to_host() for x in (*past, *first)]
        run_step(mode, 1, 7, past, seed=1)  # Another beam.
        run_step(mode, 4, 8, first, seed=2)  # The new tokens replace three rows.
        run_step(mode, 1, 8, first[::-1], seed=3)
        for x, y in zip((*past, *first), expected, strict=True):
            np.testing.assert_array_equal(x.numpy(), y)

    def test_writing_to_a_value_leaves_its_successor_unchanged(self):
        past = run_step("blocking", 1, 6, make_cache(5))
        present = run_step("blocking", 1, 7, past)
        expected = [x._copy_to_host() for x in present]
        past[0].numpy()[...] = 0
        past[1].update_inplace(np.zeros(past[1].shape(), np.float32))
        assert_all_close([x.numpy() for x in present], expected)
        self.assertFalse(past[1].numpy().any())

    def test_threads_extend_one_past(self):
        past = run_step("blocking", 1, 6, make_cache(5))
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            presents = list(pool.map(functools.partial(run_step, "blocking", 1, 7, past), range(8)))
        self.assertEqual(sum(shares_buffer(past, x) for x in presents), 1)

    @parameterized.parameters(*MODES)
    def test_shared_buffer_gets_only_the_new_rows(self, mode):
        session, cache = get_session(mode), make_cache(64)
        for x in cache:
            x[:, :, 35:] = np.nan
        feeds = make_feeds(2, 37, cache)
        y, *presents = get_session("onnxruntime").run(None, feeds)
        session.run_with_iobinding(binding := bind_all(session, feeds, cache))
        assert_all_close(binding.copy_outputs_to_cpu()[:1], [y])
        assert_all_close([x[:, :, :37] for x in cache], [x[:, :, :37] for x in presents])
        self.assertTrue(np.isnan(np.array(cache)[..., 37:, :]).all())

    @parameterized.product(token_count=(1, 20), is_shared=(False, True))
    def test_kernels_stay_between_guard_pages(self, token_count, is_shared):
        length = mmap.PAGESIZE // (2 * HEAD_SIZE * 4)
        session, cache = get_session("blocking"), make_cache(length)
        feeds = make_feeds(token_count, length + token_count * (not is_shared), cache)
        expected = get_session("onnxruntime").run(None, feeds)
        cache = list(map(models.allocate_between_guard_pages, cache))
        feeds |= dict(zip(CACHE_NAMES, cache, strict=True))
        if is_shared:
            session.run_with_iobinding(binding := bind_all(session, feeds, cache))
        actual = binding.copy_outputs_to_cpu() if is_shared else session.run(None, feeds)
        assert_all_close(actual, expected)

    @parameterized.product(mode=MODES, overlaps=(False, True))
    def test_presents_are_written_to_other_bound_memory(self, mode, overlaps):
        session, cache = get_session(mode), make_cache(20)
        feeds = make_feeds(1, 12, cache)
        expected = get_session("onnxruntime").run(None, feeds)
        binding = bind_all(session, feeds, cache[::-1] if overlaps else make_cache(20))
        session.run_with_iobinding(binding)
        assert_all_close(binding.copy_outputs_to_cpu(), expected)

    @parameterized.product(
        (
            {"feeds": make_feeds(1, 4, np.array(make_cache(3))[..., :1]), "message": "head size"},
            {"feeds": make_feeds(1, 9, make_cache(3)), "message": "seqlens_k does not fit"},
            {"feeds": make_feeds(1, 401, make_cache(400)), "message": "position is out of range"},
            {"feeds": make_feeds(1, 4, make_cache(3, 2)), "message": "past must have the shape"},
            {
                "feeds": make_feeds(1, 4, make_cache(3)[:3] + make_cache(2)[:1]),
                "message": "must have the same shape",
            },
        ),
        mode=MODES,
    )
    def test_invalid_feeds_are_rejected(self, mode, feeds, message):
        with self.assertRaisesRegex(errors.Fail, message):
            get_session(mode).run(None, feeds)

    @parameterized.parameters(*MODES)
    def test_no_new_tokens_keep_the_cache(self, mode):
        y, *presents = get_session(mode).run(None, make_feeds(0, 3, cache := make_cache(3)))
        self.assertEqual(y.shape, (1, 0, 64))
        assert_all_close(presents, cache)

    def test_only_results_in_ort_values_are_growing_views(self):
        feeds = make_feeds(1, 4, make_cache(3))
        self.assertFalse(
            any(map(kv_caches.is_growing_view, get_session("blocking").run(None, feeds)))
        )
        self.assertTrue(
            kv_caches.is_growing_view(run_step("blocking", 1, 4, make_cache(3))[0]._content)
        )
