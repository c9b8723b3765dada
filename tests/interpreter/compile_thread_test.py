import threading
from unittest import mock

from absl.testing import absltest

from jaxort.interpreter import compile_thread


class CompileThreadTest(absltest.TestCase):
    def test_waiting_while_the_thread_starts_does_not_raise(self):
        instance, start = compile_thread._CompileThread(), threading.Thread.start
        task = mock.Mock(priority=0.0)

        def wait_and_start(thread):
            instance.wait_until_idle()
            start(thread)

        with mock.patch.object(threading.Thread, "start", wait_and_start):
            instance.submit_task(task)
        instance.wait_until_idle()
        task.compile_variant.assert_called_once()
