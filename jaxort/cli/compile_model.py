"""Compiles a model for ranges of sizes, into a cache directory that other machines can use."""

import argparse
import itertools
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxort import errors, tooling
from jaxort.cli import arguments, reports

_MAX_RANGE_LENGTH = 2**24


def _parse_sizes(text: str) -> Sequence[int]:
    ranges = []
    for item in text.split(","):
        match = re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", item)
        sizes = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not sizes or sizes.stop - sizes.start > _MAX_RANGE_LENGTH:
            raise argparse.ArgumentTypeError(
                f"{item!r} is neither a size nor an ascending range such as 1-8, "
                f"of at most {_MAX_RANGE_LENGTH:,} sizes"
            )
        ranges.append(sizes)
    return list(itertools.chain(*ranges))


def _parse_named_sizes(text: str) -> tuple[str, list[Sequence[int]]]:
    name, _, axes = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form batch=1-8 or x=1-8x3x64x64")
    return name, list(map(_parse_sizes, axes.split("x")))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model_arguments(parser)
    arguments.add_input_arguments(parser)
    add = parser.add_argument
    add("--cache-dir", type=Path, required=True, metavar="DIR", help="the output directory")
    add(
        "--size",
        action="append",
        default=[],
        type=_parse_named_sizes,
        metavar="NAME=SIZES[xSIZES...]",
        help="the sizes of a named axis, such as 1-8 or 1,4,16, or of each axis of an input",
    )
    add("--target", help="the CPU's instruction set, such as avx2; by default this CPU's best")


def run_command(args: argparse.Namespace) -> reports.Report:
    shapes = dict(args.size)
    axis_sizes = {
        f"{name}[{axis}]": sizes for name in shapes for axis, sizes in enumerate(shapes[name])
    }
    with tooling.export_cache(args.cache_dir, args.target, args.threads or None) as cache:
        session = arguments.create_session(args, cache=cache)
        if args.target and session.get_providers()[0] != "CPUExecutionProvider":
            raise errors.InvalidArgument("--target requires --device cpu.")

        def create_feeds(**sizes: int) -> dict[str, np.ndarray]:
            call_shapes = [
                (name, [sizes[f"{name}[{axis}]"] for axis in range(len(shape))])
                for name, shape in shapes.items()
            ]
            call_args = argparse.Namespace(**vars(args) | {"size": call_shapes})
            return arguments.create_feeds(call_args, session)

        session.warm_up(create_feeds, **axis_sizes)
        target, thread_count = tooling.get_cpu_target(), tooling.get_cpu_thread_count()

    max_feeds = create_feeds(**{key: max(sizes) for key, sizes in axis_sizes.items()})
    max_shapes = {name: list(x.shape) for name, x in max_feeds.items()}
    directory, provider = args.cache_dir.expanduser(), session.get_providers()[0]
    megabytes = sum(path.stat().st_size for path in directory.iterdir() if path.is_file()) / 1e6
    data = {"directory": str(directory), "size_mb": megabytes, "provider": provider}
    data |= {"target": target, "threads": thread_count, "max_shapes": max_shapes}
    text = (
        f"Compiled for {provider}, target {target} and thread count {thread_count}.\n"
        f"The largest input shapes are {max_shapes}.\n"
        f"{directory} holds {megabytes:,.1f} MB. Set JAXORT_CACHE_DIR to use it."
    )
    return reports.Report(data, text)
