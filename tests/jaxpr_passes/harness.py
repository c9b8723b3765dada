"""Applies a rewrite rule to a JAX function, at the top level and in the body of a scan."""

import collections

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jaxort.jaxpr_rewriter import rewrite_jaxpr
from jaxort.kernels.backends import KernelConfig
from jaxort.pallas_cpu.spans import Span
from tests import models

CONFIG = KernelConfig()


def sample_floats(*shape):
    return models.sample_array(np.random.default_rng(shape), shape)


def sample_span(*shape):
    return Span(sample_floats(np.prod(shape) + 16), np.int32(3), shape)


def count_primitives(jaxpr):
    return collections.Counter(eqn.primitive.name for eqn in jaxpr.eqns)


def apply_rule(rule, function, *arguments):
    """Returns the counts of the primitives in `function` after the rewrite.

    Asserts that the results are unchanged, and that a scan's body is rewritten in the same way.
    """

    def run_in_scan(*arguments):
        return jax.lax.scan(lambda carry, _: (carry, function(*arguments)), (), length=1)[1]

    top_level, outer = (
        rewrite_jaxpr(jax.make_jaxpr(f)(*arguments), [rule]) for f in (function, run_in_scan)
    )
    leaves = jax.tree.leaves(arguments)
    expected = jax.tree.leaves(jax.jit(function)(*arguments))
    jax.tree.map(models.assert_close, jax.jit(jaxpr_as_fun(top_level))(*leaves), expected)
    stacked = jax.jit(jaxpr_as_fun(outer))(*leaves)
    jax.tree.map(lambda ys, y: models.assert_close(ys[0], y), stacked, expected)

    (scan,) = outer.eqns
    counts, body_counts = count_primitives(top_level), count_primitives(scan.params["jaxpr"])
    assert counts == body_counts, (counts, body_counts)
    return counts
