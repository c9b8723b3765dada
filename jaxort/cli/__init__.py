"""The `jaxort` command.

The exit code is 0 on success, 1 if a check fails (the runtimes differ, or an operator is missing
or fails), and 2 on an error that prevents the command from completing.
"""

import argparse
import json
import sys
from collections.abc import Sequence

import jaxort
from jaxort.benchmarking.display import make_printable
from jaxort.cli import bench, check, compile_model, demo, inspect, opperf, profile, run

# Each module defines `add_arguments(parser)` and `run_command(args)`, which returns a `Report`.
_COMMANDS = {
    "run": run,
    "inspect": inspect,
    "check": check,
    "bench": bench,
    "profile": profile,
    "compile": compile_model,
    "opperf": opperf,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="jaxort", description=jaxort.__doc__)
    parser.add_argument("--version", action="version", version=f"jaxort {jaxort.__version__}")
    subparsers = parser.add_subparsers(title="commands", dest="command", required=True)
    subparsers.add_parser("demo", help="classify handwritten digits, offline")
    for name, module in _COMMANDS.items():
        subparser = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        subparser.add_argument("--json", action="store_true", help="print JSON")
        module.add_arguments(subparser)
    args = parser.parse_args(argv)
    if args.command == "demo":
        demo.run_demo()
        return 0
    try:
        report = _COMMANDS[args.command].run_command(args)
    except (jaxort.errors.Error, MemoryError, OSError, ValueError) as error:
        print(f"jaxort: {make_printable(str(error), keep_newlines=True)}", file=sys.stderr)
        if args.json:
            print(json.dumps({"error": str(error)}))
        return 2
    print(json.dumps(report.data, indent=1) if args.json else report.text)
    return int(not report.is_success)
