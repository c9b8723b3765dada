import functools
from unittest import mock

from absl.testing import absltest

from jaxort.benchmarking import timing


class InterleavedTimerTest(absltest.TestCase):
    def setUp(self):
        self.clock = mock.Mock(return_value=0)
        self.enter_context(mock.patch.object(timing, "time", mock.Mock(perf_counter=self.clock)))

    def create_function(self, *durations):
        remaining = iter(durations)

        def advance_clock():
            self.clock.return_value += next(remaining)

        return advance_clock

    def test_rounds_alternate_between_functions(self):
        calls = []
        functions = {name: functools.partial(calls.append, name) for name in "ab"}
        timer = timing.InterleavedTimer(functions, functools.partial(calls.append, "|"))
        timer.run_round(timing.Schedule(2))
        timer.run_round({"a": timing.Schedule(1, warmup_calls=2), "b": timing.Schedule(1)})
        self.assertEqual("".join(calls), "|aa|bb|aaa|b")
        self.assertLen(timer.get_durations("a"), 3)

    def test_min_seconds_excludes_warmup_calls(self):
        timer = timing.InterleavedTimer({"a": self.create_function(100, 2, 3, 4, 5)})
        timer.run_round(timing.Schedule(1, min_seconds=6, warmup_calls=1))
        self.assertEqual(timer.get_durations("a"), [2, 3, 4])

    def test_speedup_is_median_of_ratios_within_rounds(self):
        functions = {"a": self.create_function(1, 2, 10), "b": self.create_function(2, 20, 30)}
        timer = timing.InterleavedTimer(functions)
        for _ in range(3):
            timer.run_round(timing.Schedule(1))
        self.assertEqual(
            (timer.compute_median_seconds("a"), timer.compute_speedup("a", "b")), (2, 3)
        )
