"""Fuses the elementwise nodes that follow a kernel into its epilogue.

- A kernel takes the longest chain of such nodes in which only the last result has other consumers.
- A DequantizeLinear that feeds the chain is fused too, so that the kernel reads the 8-bit values.
- Kernels are visited in reverse order, so a residual Add is fused into the later of its branches.
- A remaining chain gets its own kernel, a Sum of one input, if XLA could fuse it with nothing: it
  reads only feeds, weights and kernel results, and only kernels or the caller read its result.
  XLA's loops dispatch to their threads more slowly, and do not vectorize some functions.
"""

import heapq

import onnx_ir as ir

from jaxort.graph import nodes, placement
from jaxort.graph.annotations import annotate, get_annotations
from jaxort.graph.elementwise_chain import ElementwiseCall, ElementwiseChain
from jaxort.graph.frozen_array import FrozenArray
from jaxort.graph.invariance import ValuePredicate, analyze_invariance
from jaxort.passes import rewriting

_MAX_CHAIN_LENGTH = 32


def fuse_epilogues(graph: ir.Graph) -> None:
    order = {node: position for position, node in enumerate(graph)}
    for kernel in reversed(order):
        if kernel.graph is None or not placement.is_rewritable(kernel) or len(kernel.outputs) > 1:
            continue
        if nodes.get_operator(kernel).has_keyword("epilogue") and (
            chain := _find_longest_chain(kernel.outputs[0], order)
        ):
            _fuse_chain(graph, kernel, chain)
            order[kernel] = order[chain[-1]]
    is_invariant = analyze_invariance(graph)
    for node in list(graph):
        if node.graph is not None and _is_fusible(node) and not is_invariant(node.outputs[0]):
            _try_create_kernel(graph, node, order, is_invariant)


def _is_fusible(node: ir.Node) -> bool:
    return rewriting.is_elementwise(node) and get_annotations(node).epilogue is None


def _is_kernel(node: ir.Node) -> bool:
    return placement.is_rewritable(node) and nodes.get_operator(node).may_call_kernel


def _needs_materialization(value: ir.Value) -> bool:
    """Returns whether `value`, possibly reshaped, is a graph output or a kernel's input."""
    reshaped = (
        node.outputs[0] for node in value.consumers() if nodes.get_operator(node).is_reshape
    )
    return any(
        v.is_graph_output() or any(map(_is_kernel, v.consumers())) for v in (value, *reshaped)
    )


def _try_create_kernel(
    graph: ir.Graph, first: ir.Node, order: dict[ir.Node, int], is_invariant: ValuePredicate
) -> None:
    """Fuses the chain that starts at `first` into a new kernel, if XLA could not fuse it."""

    def is_materialized(value: ir.Value) -> bool:
        if is_invariant(value):
            return True
        producer, transpose_count = value.producer(), 0
        while producer and (
            nodes.get_operator(producer).is_reshape
            or producer.op_type in ("DequantizeLinear", "Transpose")
        ):
            transpose_count += producer.op_type == "Transpose"
            producer = nodes.get_inputs(producer)[0].producer()
        # Two Transposes, such as from a convolution's layout to a sequence's, usually cancel.
        return transpose_count % 2 == 0 and (producer is None or _is_kernel(producer))

    source = next((v for v in nodes.get_inputs(first) if not is_invariant(v)), None)
    if source is None or _is_kernel(first) or not is_materialized(source):
        return
    chain = _find_longest_chain(source, order) or [
        first,
        *_find_longest_chain(first.outputs[0], order),
    ]
    external_inputs = (
        v for node in chain for v in nodes.get_inputs(node) if v.producer() not in chain
    )
    if _needs_materialization(chain[-1].outputs[0]) and all(
        is_materialized(v) or rewriting.is_scalar(v) for v in external_inputs
    ):
        kernel = rewriting.insert_node(first, "Sum", [source])
        annotate(kernel, reported_op_type=first.op_type)
        for consumer, index in list(source.uses()):
            if consumer in chain:
                consumer.replace_input_with(index, kernel.outputs[0])
        _fuse_chain(graph, kernel, chain)
        order[kernel] = order[chain[-1]]


def _has_high_fan_out(value: ir.Value) -> bool:
    """Returns whether `value` has more consumers than a chain can hold. Caches a true result."""
    # Listing the consumers takes linear time, and this is called once per consumer.
    if not get_annotations(value).has_high_fan_out and len(value.consumers()) > _MAX_CHAIN_LENGTH:
        annotate(value, has_high_fan_out=True)
    return get_annotations(value).has_high_fan_out


def _find_longest_chain(result: ir.Value, order: dict[ir.Node, int]) -> list[ir.Node]:
    """Returns the longest fusible chain after `result` with no externally used intermediate."""
    chain: list[ir.Node] = []
    valid_length = 0
    frontier: list[tuple[int, ir.Node]] = []  # A heap of the chain's external consumers.
    while len(chain) < _MAX_CHAIN_LENGTH:
        if not frontier:
            valid_length = len(chain)
        if result.is_graph_output() or _has_high_fan_out(result):
            break
        for consumer in result.consumers():
            if (order[consumer], consumer) not in frontier:
                heapq.heappush(frontier, (order[consumer], consumer))
        if not frontier or not _is_fusible(frontier[0][1]):
            break
        _, next_node = heapq.heappop(frontier)
        chain.append(next_node)
        (result,) = next_node.outputs
    return chain[:valid_length]


def _is_literal(value: ir.Value) -> bool:
    """Returns whether to inline `value`. Scales stay operands, so similar layers share a kernel."""
    is_scale = any(node.op_type in rewriting.QDQ_OP_TYPES for node in value.consumers())
    return nodes.get_rank(value) == 0 and nodes.is_constant(value) and not is_scale


def _fuse_chain(graph: ir.Graph, kernel: ir.Node, chain: list[ir.Node]) -> None:
    dequantizers = (
        rewriting.match_producer(value, "DequantizeLinear")
        for node in chain
        for value in node.inputs
    )
    copied = [
        node
        for node in dict.fromkeys(dequantizers)
        if node and node not in chain and rewriting.is_elementwise(node)
    ]
    fused_nodes = [*copied, *chain]
    results = [node.outputs[0] for node in fused_nodes]
    inputs = dict.fromkeys(value for node in fused_nodes for value in nodes.get_inputs(node))
    literals = [value for value in inputs if _is_literal(value)]
    operands = [value for value in inputs if value not in (kernel.outputs[0], *results, *literals)]
    epilogue = _build_epilogue(fused_nodes, [kernel.outputs[0], *operands], literals)
    annotate(kernel, epilogue=epilogue, fused_node_names=tuple(node.name for node in chain))

    first_operand = len(kernel.inputs)
    kernel.resize_inputs(first_operand + len(operands))
    for index, value in enumerate(operands, first_operand):
        kernel.replace_input_with(index, value)
    graph.remove(kernel)
    chain[-1].append(kernel)
    chain[-1].outputs[0].replace_all_uses_with(kernel.outputs[0], replace_graph_outputs=True)
    graph.remove(chain, safe=True)


def _build_epilogue(
    fused_nodes: list[ir.Node], arguments: list[ir.Value], literals: list[ir.Value]
) -> ElementwiseChain:
    """Returns `fused_nodes` as a function of `arguments`, of which the kernel's result is first."""
    values = [*arguments, *(node.outputs[0] for node in fused_nodes)]
    references: dict[ir.Value, int | FrozenArray] = {
        **{value: FrozenArray.from_array(nodes.read_initializer(value)) for value in literals},
        **{value: index for index, value in enumerate(values)},
    }

    def make_call(node: ir.Node) -> ElementwiseCall:
        inputs = tuple(None if value is None else references[value] for value in node.inputs)
        return ElementwiseCall(
            nodes.get_operator(node), tuple(nodes.get_attributes(node).items()), inputs
        )

    return ElementwiseChain(tuple(map(make_call, fused_nodes)), len(arguments) - 1)
