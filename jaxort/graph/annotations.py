"""The typed records in which validation, placement and the passes store their results.

Each node, value and subgraph has one record in its `meta`. Records are immutable, because cloning
and inlining copy `meta` shallowly, so that a clone and its original share a record.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, overload

import onnx_ir as ir

from jaxort.graph.elementwise_chain import ElementwiseChain
from jaxort.graph.interface import Placement, Port
from jaxort.ops.registry import Operator

_META_KEY = "jaxort"


@dataclasses.dataclass(frozen=True, slots=True)
class NodeAnnotations:
    """The annotations of a node.

    Attributes:
        custom_operator: The operator, if a user registered it.
        python_attributes: Attributes of an internal operator, which may be any Python objects.
        reported_op_type: The `op_type` to report for a node that replaces one of the model's.
        placement: Where the node runs, and why. It is None for a node that a pass created.
        is_pinned: Whether the `placement` option set the placement.
        runs_each_call: Whether a host node runs between stages, instead of during tracing.
        epilogue: The elementwise operations that are fused into the node.
        fused_node_names: The names of the nodes that `epilogue` replaces.
    """

    custom_operator: Operator | None = None
    python_attributes: Mapping[str, object] = dataclasses.field(default_factory=dict)
    reported_op_type: str | None = None
    placement: Placement | None = None
    is_pinned: bool = False
    runs_each_call: bool = False
    epilogue: ElementwiseChain | None = None
    fused_node_names: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True, slots=True)
class ValueAnnotations:
    """The annotations of a value.

    Attributes:
        is_lifted: Whether it is an initializer that jaxort created, and so never a parameter.
        is_static: Whether its content is available on the host during tracing.
        is_host_constant: Whether it is a static initializer or literal.
        is_parameter: Whether it is a float weight, whose content no pass may read.
        has_high_fan_out: Whether it is known to have more consumers than an epilogue can hold.
    """

    is_lifted: bool = False
    is_static: bool = False
    is_host_constant: bool = False
    is_parameter: bool = False
    has_high_fan_out: bool = False


@dataclasses.dataclass(frozen=True, slots=True)
class SubgraphAnnotations:
    """The annotations of a subgraph.

    Attributes:
        declared_inputs: The inputs, with the shapes that the model declares.
        declared_outputs: The outputs, with the shapes that the model declares.
        capture_count: The number of trailing inputs that are values of an outer scope.
        counter_shape: The shape of a Loop's iteration number.
        always_continues: Whether the condition that a Loop's body returns is the constant true.
    """

    declared_inputs: tuple[Port, ...] = ()
    declared_outputs: tuple[Port, ...] = ()
    capture_count: int = 0
    counter_shape: tuple[int, ...] = ()
    always_continues: bool = False


_DEFAULTS = {
    ir.Node: NodeAnnotations(),
    ir.Value: ValueAnnotations(),
    ir.Graph: SubgraphAnnotations(),
}


@overload
def get_annotations(owner: ir.Node) -> NodeAnnotations: ...
@overload
def get_annotations(owner: ir.Value) -> ValueAnnotations: ...
@overload
def get_annotations(owner: ir.Graph) -> SubgraphAnnotations: ...
def get_annotations(owner: ir.Node | ir.Value | ir.Graph) -> object:
    return owner.meta.get(_META_KEY) or _DEFAULTS[type(owner)]


def annotate(owner: ir.Node | ir.Value | ir.Graph, **fields: Any) -> None:  # noqa: ANN401
    """Sets `fields` in the record of `owner`. Raises TypeError for a field that it lacks."""
    owner.meta[_META_KEY] = dataclasses.replace(get_annotations(owner), **fields)
