"""Runs tests through the interpreter."""

import contextlib
import os
from unittest import mock

import numpy as np
from absl.testing import parameterized

from jaxort.interpreter import BufferPool, kernel_calls
from jaxort.runtime.compiler import Compiler
from jaxort.runtime.interpreted_stage import InterpretedStage
from tests import models


class InterpreterTestCase(parameterized.TestCase):
    """Sessions interpret every call, with reference kernels. Compiling with XLA fails the test."""

    def setUp(self):
        super().setUp()
        if not models.ON_CPU:
            self.skipTest("Only CPU sessions are interpreted.")
        self.enter_context(mock.patch.dict(os.environ, JAXORT_COMPILATION="background"))
        self.enter_context(mock.patch.object(InterpretedStage, "should_compile", lambda *_: False))
        self.enter_context(mock.patch.object(kernel_calls, "COMPILE_THRESHOLD_SECONDS", np.inf))
        self.compile_stage = self.enter_context(
            mock.patch.object(Compiler, "compile", autospec=True, side_effect=Compiler.compile)
        )
        self.addCleanup(self.compile_stage.assert_not_called)


@contextlib.contextmanager
def use_compiled_kernels():
    """A kernel is compiled after its first call, and all the padding that it gets is poisoned."""
    allocate = BufferPool.allocate

    def allocate_poisoned(pool, shape, dtype):
        array = allocate(pool, shape, dtype)
        array[...] = models.get_poison_value(dtype)
        return array

    with (
        mock.patch.object(kernel_calls, "COMPILE_THRESHOLD_SECONDS", 0),
        mock.patch.object(BufferPool, "allocate", allocate_poisoned),
    ):
        yield
