"""Expands the node of a composite operator into the nodes that the operator's function emits.

The passes then pack and fuse those nodes like any others.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
import onnx_ir as ir

from jaxort import errors
from jaxort.graph import nodes, proto_compat
from jaxort.graph.annotations import annotate, get_annotations
from jaxort.ops.common import GraphBuilder
from jaxort.ops.registry import INTERNAL, MICROSOFT, OPERATORS

type _TypeSpec = np.dtype | type | list[_TypeSpec] | dict[np.dtype | type, np.dtype | type]


class Builder:
    """Implements `GraphBuilder` by inserting nodes after the node `composite`.

    Nodes use the newest version of their operator. Internal operators accept any objects as
    attributes. The composite's inputs have types, but the emitted values have none yet.
    """

    def __init__(self, composite: ir.Node) -> None:
        self._composite = self._last_node = composite

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        versions = (
            each for key in ("", MICROSOFT, INTERNAL) for each in OPERATORS.get((key, op_type), ())
        )
        builtin, *_ = (each for each in versions if not each.is_custom)
        return functools.partial(self._emit_node, builtin.domain, op_type)

    def emit_constant_like(self, number: npt.ArrayLike, value: ir.Value) -> ir.Value:
        return self.CastLike(np.asarray(number), value)

    def emit_cast(self, value: ir.Value, dtype: npt.DTypeLike) -> ir.Value:
        to = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return value if value.dtype == to else self.Cast(value, to=to)

    def get_dtype(self, value: ir.Value) -> np.dtype:
        """Returns the dtype of `value`, or float32 for a custom operator's untyped output."""
        return (value.dtype or ir.DataType.FLOAT).numpy()

    def set_dtype(self, value: ir.Value, dtype: npt.DTypeLike) -> None:
        value.dtype = _to_data_type(dtype)

    def get_constant(self, value: ir.Value | None) -> np.ndarray | None:
        return nodes.get_constant(value)

    def is_output_used(self, index: int) -> bool:
        return any(map(_is_used, self._composite.outputs[index : index + 1]))

    def restore_input_shapes(self, subgraph: ir.Graph) -> None:
        ports = get_annotations(subgraph).declared_inputs
        for value, port in zip(subgraph.inputs, ports, strict=True):
            if port.shape is not None:
                value.shape = ir.Shape([n if isinstance(n, int) else None for n in port.shape])

    def _emit_node(
        self,
        domain: str,
        op_type: str,
        *inputs: object,
        outputs: int = 1,
        output_type: _TypeSpec | None = None,
        **keywords: object,
    ) -> ir.Value | tuple[ir.Value, ...]:
        attributes: dict[str, Any] = {
            name: value for name, value in keywords.items() if value is not None
        }
        subgraphs = {name: x for name, x in attributes.items() if isinstance(x, ir.Graph)}
        node = ir.node(
            op_type,
            list(map(self._to_value, inputs)),
            subgraphs if domain == INTERNAL else attributes,
            domain=domain,
            num_outputs=outputs,
            version=1 if domain else onnx.defs.onnx_opset_version(),
            name=self._composite.name,
        )
        if domain == INTERNAL:
            annotate(
                node, python_attributes={k: v for k, v in attributes.items() if k not in subgraphs}
            )
        if subgraphs:
            annotate(node, reported_op_type=self._composite.op_type)
        node.outputs[0].type = None if output_type is None else _make_type(output_type)
        self._last_node.append(node)
        self._last_node = node
        return node.outputs[0] if outputs == 1 else tuple(node.outputs)

    def _to_value(self, x: object) -> ir.Value | None:
        if x is None or isinstance(x, ir.Value):
            return x
        graph = self._composite.graph
        assert graph is not None
        name = f"{self._composite.name} (constant {len(graph.initializers)})"
        return nodes.add_constant(graph, name, nodes.to_tensor(np.asarray(x)))


def _is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def _make_type(spec: _TypeSpec) -> ir.TypeProtocol:
    """Returns a tensor type for a dtype, a sequence for `[spec]`, or a map for `{key: value}`."""
    if isinstance(spec, list):
        return ir.SequenceType(_make_type(*spec))
    if isinstance(spec, dict):
        ((key, value),) = spec.items()
        return proto_compat.make_map_type(_to_data_type(key), _to_data_type(value))
    return ir.TensorType(_to_data_type(spec))


def _to_data_type(dtype: npt.DTypeLike) -> ir.DataType:
    return ir.DataType(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def expand_composite(node: ir.Node) -> None:
    """Replaces `node` with its expansion, which an ongoing iteration over the graph visits next."""
    operator = nodes.get_operator(node)
    builder: GraphBuilder = Builder(node)
    supplied = {"builder": builder, "outputs": len(node.outputs)}
    try:
        keywords = nodes.get_attributes(node) | nodes.get_subgraphs(node)
        keywords |= {name: supplied[name] for name in operator.reserved_keywords}
        results = operator(*node.inputs, **keywords)
        if len(results) < len(node.outputs):
            raise ValueError(f"it has {len(node.outputs)} outputs, but computes {len(results)}")
        for old, new in zip(node.outputs, results, strict=False):
            if new is None and _is_used(old):
                raise ValueError(f"it does not compute its output {old.name!r}")
            if new is not None:
                # A copy of a host loop's result would need a compiled stage of its own.
                if not nodes.get_subgraphs(node):
                    new = builder.Identity(new)
                    new.type = old.type
                new.name = old.name
                old.replace_all_uses_with(new, replace_graph_outputs=True)
    except NotImplementedError as error:
        raise errors.NotImplemented(f"{nodes.describe_node(node)}: {error}") from None
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        MemoryError,
        TypeError,
        ValueError,
    ) as error:
        raise errors.InvalidGraph(f"{nodes.describe_node(node)} is malformed: {error}") from error
    assert node.graph is not None
    node.graph.remove(node, safe=True)
