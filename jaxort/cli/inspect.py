"""Shows a model's inputs, outputs, missing operators, placement, stages and kernels."""

import argparse
import collections

from jaxort import tooling
from jaxort.benchmarking import display
from jaxort.cli import arguments, reports


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model_arguments(parser)
    parser.add_argument("--nodes", action="store_true", help="list each node's placement")


def run_command(args: argparse.Namespace) -> reports.Report:
    provider, _ = arguments.select_provider(args)
    info = tooling.describe_model(
        args.model, provider, precision=args.precision, kernels=args.kernels
    )
    tables: dict[str, list[dict[str, object]]] = {
        "opsets": [
            {"domain": domain or "ai.onnx", "version": version}
            for domain, version in info.opsets.items()
        ],
        "inputs": list(map(_format_value, info.inputs)),
        "outputs": list(map(_format_value, info.outputs)),
        "missing_operators": [
            {"operator": operator, "count": len(nodes), "first_node": nodes[0]}
            for operator, nodes in info.missing_operators.items()
        ],
    }
    if info.missing_operators:
        return reports.Report(tables, _format_tables(tables), is_success=False)
    tables |= {
        "placement": [
            {"node": name, **placement._asdict()} for name, placement in info.placement.items()
        ],
        "stages": [_format_stage(index, stage) for index, stage in enumerate(info.stages)],
        "kernels": [
            {"operator": operator, "steps": step_count, "fused_nodes": fused_node_count}
            for operator, step_count, fused_node_count in info.kernels
        ],
    }
    counts = collections.Counter(info.placement.values()).most_common()
    summary = [{"nodes": count, **placement._asdict()} for placement, count in counts]
    text = _format_tables(tables if args.nodes else tables | {"placement": summary})
    return reports.Report(tables, text)


def _format_tables(tables: dict[str, list[dict[str, object]]]) -> str:
    return "\n\n".join(
        f"{key.replace('_', ' ').capitalize()}\n{display.format_table(rows)}"
        for key, rows in tables.items()
    )


def _format_value(value: tooling.ValueInfo) -> dict[str, object]:
    return {"name": value.name, "type": value.type, "shape": value.shape and list(value.shape)}


def _format_stage(index: int, stage: tooling.StageInfo) -> dict[str, object]:
    return {
        "stage": index,
        "where": stage.where,
        "steps": len(stage.step_names),
        "first": stage.step_names[0],
        "last": stage.step_names[-1],
    }
