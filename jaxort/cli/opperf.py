"""Times single operators, and compares them with onnxruntime if it is installed."""

import argparse
import json
from pathlib import Path

from jaxort import errors, opperf
from jaxort.benchmarking import display
from jaxort.cli import arguments, reports
from jaxort.opperf import catalog, documents


def _parse_setting(text: str) -> tuple[str, object]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form axis=0 or strides=[2,2]")
    try:
        return name, json.loads(value)
    except json.JSONDecodeError:
        return name, value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="operators, categories or sort; by default all")
    add("--size", choices=catalog.SIZES, default="large", help="the size of the default inputs")
    add(
        "--shapes",
        action="append",
        nargs="+",
        type=arguments.parse_shape,
        metavar="NxN",
        help="the tensor shapes of a custom case; may be repeated for more cases",
    )
    add(
        "--set",
        action="append",
        default=[],
        type=_parse_setting,
        metavar="NAME=VALUE",
        help="an attribute or a constant input; null omits it",
    )
    add("--dtype", help="the dtype that replaces float32")
    add("--backward", action="store_true", help="time the gradient too")
    add("--warmup", type=int, help="untimed calls in each round; by default for 5 ms")
    add("--runs", type=arguments.parse_positive_int, help="timed calls: 25, or 5 if they are slow")
    arguments.add_session_arguments(parser)
    add(
        "-o",
        "--output",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help=".json, .md, or a plot in .svg, .png or .pdf; may be repeated",
    )
    add_exclusive = parser.add_mutually_exclusive_group().add_argument
    add_exclusive("--list", action="store_true", help="list the categories and their operators")
    add_exclusive("--load", metavar="FILE.json", help="show saved results")
    add_exclusive("--compare", nargs=2, metavar=("BEFORE.json", "AFTER.json"))


def run_command(args: argparse.Namespace) -> reports.Report:
    if args.names and (args.list or args.load or args.compare):
        raise errors.InvalidArgument("--list, --load and --compare take no operator names.")
    if args.list:
        return _list_categories()
    for path in args.output:
        documents.check_output_path(path)
    document: opperf.Results | opperf.Comparison
    if args.compare:
        document = opperf.compare(*args.compare)
    else:
        document = opperf.load(args.load) if args.load else _run_cases(args)
    for path in args.output:
        document.save(path)
    return reports.Report(document.to_dict(), str(document), document.is_good)


def _run_cases(args: argparse.Namespace) -> opperf.Results:
    settings = dict(args.set)
    inputs = [{"shapes": shapes, **settings} for shapes in args.shapes or ()]
    return opperf.run_performance_test(
        args.names,
        inputs or settings or None,
        size=args.size,
        run_backward=args.backward,
        dtype=args.dtype,
        warmup=args.warmup,
        runs=args.runs,
        provider=arguments.select_provider(args),
        threads=args.threads,
        precision=args.precision,
        kernels=args.kernels,
    )


def _list_categories() -> reports.Report:
    categories, excluded = opperf.categories(), catalog.EXCLUDED_OPERATORS
    lines = [f"{name}: {' '.join(operators)}" for name, operators in categories.items()]
    reasons = display.format_table(
        [{"without a case": name, "as": reason} for name, reason in excluded.items()]
    )
    data = {"categories": categories, "without_a_case": excluded}
    return reports.Report(data, "\n".join([*lines, "", reasons]))
