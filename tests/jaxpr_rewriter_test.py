import jax
import numpy as np
from absl.testing import parameterized
from jax import lax
from jax.extend.core import jaxpr_as_fun

from jaxort.jaxpr_rewriter import Replacement, rewrite_jaxpr
from tests.jaxpr_passes.harness import apply_rule, count_primitives, sample_floats

X = sample_floats(4, 6)


def cancel_negations(op):
    if op.primitive is lax.neg_p and (inner := op.operands[0].get_producer(lax.neg_p)):
        return Replacement(lambda x: x, inner.operands)
    return None


def expand_subtraction(op):
    return (
        Replacement(lambda a, b: a + lax.neg(b), op.operands) if op.primitive is lax.sub_p else None
    )


def negate_twice(x):
    return lax.neg(lax.neg(x))


def rewrite_function(function, *rules):
    rewritten = rewrite_jaxpr(jax.make_jaxpr(function)(X), rules)
    np.testing.assert_allclose(jaxpr_as_fun(rewritten)(X)[0], function(X), 1e-6)
    return rewritten


class RewriterTest(parameterized.TestCase):
    def test_matched_operation_is_replaced(self):
        self.assertEqual(
            apply_rule(cancel_negations, lambda x: abs(negate_twice(x)), X), {"abs": 1}
        )

    def test_unmatched_operations_are_kept(self):
        self.assertEqual(apply_rule(cancel_negations, lambda x: -abs(-x), X), {"neg": 2, "abs": 1})

    def test_intermediate_with_another_consumer_is_kept(self):
        counts = apply_rule(cancel_negations, lambda x: (y := -x) * -y, X)
        self.assertEqual(counts, {"neg": 1, "mul": 1})

    def test_rules_apply_to_replacements(self):
        jaxpr = rewrite_function(lambda x: x - (-x), expand_subtraction, cancel_negations)
        self.assertEqual(count_primitives(jaxpr), {"add": 1})

    def test_cached_replacement_gets_fresh_variables(self):
        counts = apply_rule(expand_subtraction, lambda x: (x - abs(x)) * (abs(x) - x), X)
        self.assertEqual((counts["sub"], counts["add"]), (0, 2))

    def test_replacement_keeps_name_scope(self):
        jaxpr = rewrite_function(jax.named_scope("node")(lambda x: x - x), expand_subtraction)
        self.assertEqual([str(eqn.source_info.name_stack) for eqn in jaxpr.eqns], ["node"] * 2)

    @parameterized.named_parameters(
        ("cond", lambda x: lax.cond(x[0, 0] > 0, negate_twice, abs, x)),
        (
            "while",
            lambda x: lax.while_loop(lambda y: y.max() < 9, lambda y: negate_twice(y + 4), x),
        ),
    )
    def test_control_flow_bodies_are_rewritten(self, function):
        self.assertIn("= neg ", str(rewrite_function(function)))
        self.assertNotIn("= neg ", str(rewrite_function(function, cancel_negations)))

    def test_dead_code_elimination_keeps_effects(self):
        def run_with_effect(x):
            lax.exp(x)
            jax.debug.callback(lambda _: None, abs(x))
            return x

        counts = count_primitives(rewrite_function(run_with_effect))
        self.assertEqual((counts["exp"], counts["abs"]), (0, 1))

    @parameterized.named_parameters(
        ("reshape", lambda x: x.reshape(2, 12), True),
        ("unit_axis_transpose", lambda x: x[:, None].transpose(1, 0, 2), True),
        ("transpose", lambda x: x.T, False),
        ("slice", lambda x: x[1:], False),
        ("broadcast", lambda x: lax.broadcast(x, (2,)), False),
    )
    def test_skip_reshapes_preserves_element_order(self, view, reaches_input):
        sources = []

        def record_source(op):
            if op.primitive is lax.abs_p:
                sources.append(op.operands[0].skip_reshapes())

        rewrite_function(lambda x: abs(view(x)), record_source)
        self.assertEqual([source.producer is None for source in sources], [reaches_input])
