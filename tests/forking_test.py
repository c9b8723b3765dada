import concurrent.futures
import http.client
import os
import socket
import subprocess
import sys
import textwrap

import numpy as np
from absl.testing import absltest, parameterized

from tests import models

# `c` needs XLA's thread pool, and `s` is a host step that JAX runs eagerly.
_SESSION_SOURCE = '''
    import faulthandler, os, threading, traceback
    import numpy as np, onnx.parser, jaxort
    import numpy.random, numpy.testing  # A fork during a lazy import would inherit its lock.

    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18]>
        g (float[n, 128] x) => (float[n, n] c, float[n, 128] s) {
            [project] h = MatMul(x, w) t = Transpose(h) p = MatMul(h, t) c = Cos(p)
            [softmax] s = Softmax(x)
        }""")
    w = np.eye(128, dtype=np.float32)[::-1] / 16
    model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))

    def create_session(compilation, **options):
        cache = jaxort.CacheConfig(max_bytes=0)
        return jaxort.InferenceSession(model, compilation=compilation, cache=cache, **options)

    def check_rows(session, row_count):
        x = np.random.default_rng(row_count).random((row_count, 128), np.float32)
        c, s = session.run(None, {"x": x})
        # OpenBLAS deadlocks if one thread forks while another multiplies outside jaxort.
        np.testing.assert_allclose(c, np.cos(np.einsum("ik,jk", x, x) / 256), rtol=1e-4)
        np.testing.assert_allclose(s, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-4)

    def run_in_child(function):
        if not (pid := os.fork()):
            faulthandler.dump_traceback_later(90, exit=True)
            try:
                function()
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0
'''


def _run_script(source):
    return models.run_python(textwrap.dedent(_SESSION_SOURCE) + textwrap.dedent(source))


class ForkTest(parameterized.TestCase):
    def test_child_reuses_programs_and_compiles_new_ones(self):
        _run_script("""
            from unittest import mock
            from jaxort.runtime.compiler import Compiler

            session = create_session("blocking", placement={"softmax": "host"})
            check_rows(session, 300)

            def serve():
                with mock.patch.object(Compiler, "compile", side_effect=AssertionError):
                    check_rows(session, 300)
                check_rows(session, 600)
                check_rows(create_session("blocking"), 5)
                finished = threading.Event()
                feeds = {"x": np.ones((300, 128), np.float32)}
                session.run_async(None, feeds, lambda *_: finished.set(), None)
                finished.wait()

            session.run_async(None, {}, lambda *_: None, None)
            run_in_child(serve)
            check_rows(session, 300)
        """)

    def test_fork_while_other_threads_trace_compile_and_run(self):
        _run_script("""
            session, is_finished = create_session("background"), threading.Event()

            def serve_until_finished():
                session.warm_up(n=[40])
                while not is_finished.is_set():
                    check_rows(session, 40)
                    check_rows(session, 200)

            thread = threading.Thread(target=serve_until_finished, daemon=True)
            thread.start()
            for row_count in (40, 200, 7, 500):
                run_in_child(lambda: check_rows(session, row_count))

            def warm_up():
                session.warm_up(n=[900])
                check_rows(session, 900)
                (programs,) = session._loaded.executor.program_caches.values()
                assert list(programs)

            is_finished.set()
            run_in_child(warm_up)
            thread.join()
        """)

    def test_gunicorn_serves_preloaded_session_from_two_workers(self):
        directory = self.create_tempdir()
        application_source = """
            session = create_session("background")
            session.warm_up(n=[64])

            def application(environment, start_response):
                x = np.frombuffer(environment["wsgi.input"].read(), np.float32).reshape(-1, 128)
                (c,) = session.run(["c"], {"x": x})
                start_response("200 OK", [("Worker", str(os.getpid()))])
                return [c.tobytes()]
        """
        source = "".join(map(textwrap.dedent, (_SESSION_SOURCE, application_source)))
        directory.create_file("server.py", source)
        listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        command = [sys.executable, "-m", "gunicorn", "--preload", "--workers=2"]
        command += ["--no-control-socket", f"--bind=fd://{listener.fileno()}"]
        command += [f"--pythonpath={os.fspath(directory)}", "server:application"]
        server = self.enter_context(subprocess.Popen(command, pass_fds=[listener.fileno()]))
        self.addCleanup(server.terminate)

        def check_request(row_count):
            x = np.random.default_rng(row_count).random((row_count, 128), np.float32)
            connection = http.client.HTTPConnection(*listener.getsockname(), timeout=100)
            connection.request("POST", "/", x.tobytes())
            with connection.getresponse() as response:
                actual = np.frombuffer(response.read(), np.float32).reshape(row_count, row_count)
            connection.close()
            np.testing.assert_allclose(actual, np.cos(x @ x.T / 256), rtol=1e-4)
            return response.headers["Worker"]

        worker_ids = set()
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            for _ in range(50):
                worker_ids.update(pool.map(check_request, [64, 1, 300, 17, 64, 512, 3, 129] * 3))
                if len(worker_ids) > 1:
                    break
        self.assertLen(worker_ids, 2)


if __name__ == "__main__":
    absltest.main()
