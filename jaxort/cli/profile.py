"""Measures the time of each node, or of each group of fused nodes."""

import argparse
import collections
import json
from pathlib import Path
from typing import Any

from jaxort import tooling
from jaxort.benchmarking import display
from jaxort.cli import arguments, reports


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model_arguments(parser)
    arguments.add_feed_arguments(parser)
    parser.add_argument("--runs", type=arguments.parse_positive_int, default=10)
    parser.add_argument("--by", choices=["node", "operator"], default="node")
    parser.add_argument(
        "--top", type=arguments.parse_positive_int, default=25, help="the number of rows"
    )
    parser.add_argument(
        "--trace", type=Path, metavar="FILE.json", help="for chrome://tracing or Perfetto"
    )


def run_command(args: argparse.Namespace) -> reports.Report:
    session = arguments.create_session(args)
    feeds = arguments.create_feeds(args, session)
    session.run(None, feeds)  # Compile before profiling.
    with tooling.SessionInspector(session).record_profile() as events:
        for _ in display.with_progress_bar(range(args.runs), "Profiling"):
            session.run(None, feeds)
    if args.trace:
        with tooling.open_atomically(args.trace) as file:
            file.write(json.dumps(events).encode())

    milliseconds: dict[tuple[str | None, str], float] = collections.defaultdict(float)
    fused_nodes: dict[tuple[str | None, str], dict[str, None]] = collections.defaultdict(dict)
    for event in events:
        if event["cat"] != "Node":
            continue
        name, event_args = event["name"].removesuffix("_kernel_time"), event["args"]
        key = name if args.by == "node" else None, event_args["op_name"]
        milliseconds[key] += event["dur"] / 1000 / args.runs
        fused_nodes[key].update(dict.fromkeys(event_args["nodes"][1:]))
    total_ms = sum(milliseconds.values())
    rows: list[dict[str, Any]] = [
        {"ms": ms, "percent": 100 * ms / total_ms, "operator": key[1]}
        | ({"node": key[0], "fused": list(fused_nodes[key])} if key[0] else {})
        for key, ms in sorted(milliseconds.items(), key=lambda item: -item[1])
    ]
    table_rows = [
        row | {"fused": len(row["fused"])} if "fused" in row else row for row in rows[: args.top]
    ]
    text = f"{display.format_table(table_rows)}\n\nAll {len(rows)} take {total_ms:.3g} ms a call."
    return reports.Report({"total_ms": total_ms, "rows": rows}, text)
