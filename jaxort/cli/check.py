"""Compares a model's outputs with onnxruntime's, and names the first node that differs."""

import argparse
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from jaxort import tooling
from jaxort.benchmarking import differences, display
from jaxort.cli import arguments, reports

_MAX_OUTPUTS_PER_RUN = 300
# A difference in the last bit of a float can change its quantized value by a whole step.
_QUANTIZED_TOLERANCE = 5e-2


def _parse_tolerance(text: str) -> float:
    if not (tolerance := float(text)) >= 0:
        raise argparse.ArgumentTypeError(f"{text} is not a non-negative number")
    return tolerance


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model_arguments(parser)
    arguments.add_feed_arguments(parser)
    parser.add_argument(
        "--tolerance",
        type=_parse_tolerance,
        help="the limit on a tensor's maximum error divided by its maximum magnitude. By default "
        "1e-4; 1e-2 for 16-bit floats, 0 for integers, and 5e-2 throughout a quantized model",
    )


def run_command(args: argparse.Namespace) -> reports.Report:
    args.precision = args.precision or "float32"
    session = arguments.create_session(args)
    feeds = arguments.create_feeds(args, session)
    if args.tolerance is None and tooling.SessionInspector(session).is_quantized:
        args.tolerance = _QUANTIZED_TOLERANCE
    names = [output.name for output in session.get_outputs()]
    results = (
        session.run(None, feeds),
        arguments.create_baseline_runner(args, args.model, avoid_saturation=True)(feeds),
    )
    del session

    def compare_outputs() -> reports.Report:
        rows = [
            {"output": name, **_compare_values(actual, expected, args.tolerance)}
            for name, actual, expected in zip(names, *results, strict=True)
        ]
        agrees = all(row["agrees"] for row in rows)
        return reports.Report(
            {"agrees": agrees, "outputs": rows}, display.format_table(rows), agrees
        )

    # The graph is needed only if the outputs differ: every default tolerance is stricter than
    # `_QUANTIZED_TOLERANCE`.
    if (report := compare_outputs()).is_success:
        return report
    model = tooling.read_model(args.model)
    if args.tolerance is None and _uses_int8_activations(model.graph):
        args.tolerance = _QUANTIZED_TOLERANCE
        if (report := compare_outputs()).is_success:
            return report

    difference = _find_first_difference(args, model, feeds)
    diagnosis = (
        f"The first node that differs:\n{display.format_table([difference])}"
        if difference
        else "Every node agrees when it is not fused, so the difference comes from a fusion."
    )
    data = {**report.data, "first_difference": difference}
    return reports.Report(data, f"{report.text}\n\n{diagnosis}", is_success=False)


def _uses_int8_activations(graph: ir.Graph) -> bool:
    """Returns whether onnxruntime may round activations, which jaxort may not do identically."""
    return any(
        node.op_type == "DynamicQuantizeLSTM" or node.attributes.get_int("accuracy_level", 0) > 1
        for node in graph.all_nodes()
    )


def _compare_values(actual: object, expected: object, tolerance: float | None) -> dict[str, object]:
    error = differences.compute_error(actual, expected)
    if tolerance is None:
        tolerance = differences.get_default_tolerance(actual)
    return {"error": reports.to_json_number(error), "agrees": bool(error <= tolerance)}


def _find_first_difference(
    args: argparse.Namespace, model: ir.Model, feeds: Mapping[str, np.ndarray]
) -> dict[str, object] | None:
    """Compares the outputs of every node, by making them the outputs of `model` in batches.

    A difference inside a subgraph is attributed to the node that contains the subgraph.
    """
    values = [
        (node, value)
        for node in model.graph
        if node.op_type != "Constant"
        for value in node.outputs
        if value.name
    ]
    with tempfile.TemporaryDirectory() as directory:
        path = str(Path(directory, "model.onnx"))
        for start in display.with_progress_bar(
            range(0, len(values), _MAX_OUTPUTS_PER_RUN), "Searching"
        ):
            batch = values[start : start + _MAX_OUTPUTS_PER_RUN]
            model.graph.outputs[:] = [value for _, value in batch]
            tooling.write_model(model, path)
            results = (
                arguments.create_session(args, path).run(None, feeds),
                arguments.create_baseline_runner(args, path, avoid_saturation=True)(feeds),
            )
            for (node, value), actual, expected in zip(batch, *results, strict=True):
                comparison = _compare_values(actual, expected, args.tolerance)
                if not comparison["agrees"]:
                    return {
                        "node": node.name,
                        "operator": node.op_type,
                        "value": value.name,
                        "error": comparison["error"],
                    }
    return None
