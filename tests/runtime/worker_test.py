import functools
import os
import time
from unittest import mock

import psutil
from absl.testing import absltest

from jaxort import host_resources
from jaxort.runtime import worker
from tests import models


class Owner:
    pass


class WorkerTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        self.owner, self.results = Owner(), []

    def submit_job(self, job):
        results = self.results
        return worker.submit_job(self.owner, lambda _: job, lambda _, y: results.append(y))

    def test_failed_job_is_logged_and_the_next_one_runs(self):
        with self.assertLogs("jaxort", "WARNING") as logs:
            self.submit_job(functools.partial(int, "x")).result(60)
        self.assertIn("invalid literal", logs.output[0])
        self.submit_job(os.getpid).result(60)
        self.assertLen(self.results, 1)
        self.assertNotEqual(self.results[0], os.getpid())

    def test_job_ends_with_its_owner(self):
        self.submit_job(os.getpid).result(60)
        future = self.submit_job(functools.partial(time.sleep, 1000))
        time.sleep(0.1)
        del self.owner
        future.result(60)
        self.assertLen(self.results, 1)

    def test_job_that_exceeds_the_memory_limit_is_stopped(self):
        with (
            mock.patch.object(host_resources, "get_host_memory_bytes", return_value=2**20),
            self.assertLogs("jaxort", "WARNING") as logs,
        ):
            self.submit_job(functools.partial(time.sleep, 1000)).result(60)
        self.assertIn("half of the host's memory", logs.output[0])

    def test_exit_neither_waits_for_the_worker_nor_leaves_it_running(self):
        source = """
            import functools, time
            from jaxort.runtime import worker
            worker.submit_job(time, lambda _: functools.partial(time.sleep, 1000), print)
            while not (process := worker._get_worker()._process):
                time.sleep(0.01)
            print(process.pid)
        """
        self.assertFalse(psutil.pid_exists(int(models.run_python(source))))
