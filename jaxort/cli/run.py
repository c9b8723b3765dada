"""Runs a model, summarizes its outputs, and optionally saves them."""

import argparse
import zipfile
from pathlib import Path

import numpy as np

from jaxort import errors, tooling
from jaxort.benchmarking import display
from jaxort.benchmarking.differences import flatten_output
from jaxort.cli import arguments, reports


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model_arguments(parser)
    arguments.add_feed_arguments(parser)
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="a .npz file, or .npy for one output"
    )


def run_command(args: argparse.Namespace) -> reports.Report:
    session = arguments.create_session(args, compilation="background")
    results = session.run(None, arguments.create_feeds(args, session))
    pairs = zip(session.get_outputs(), results, strict=True)
    arrays = dict(item for output, y in pairs for item in flatten_output(output.name, y))
    if args.output:
        _save_outputs(args.output, arrays)
    rows = [_summarize_output(name, y) for name, y in arrays.items()]
    return reports.Report({"outputs": rows}, display.format_table(rows))


def _save_outputs(path: Path, arrays: dict[str, np.ndarray]) -> None:
    if path.suffix == ".npy" and len(arrays) != 1:
        raise errors.InvalidArgument(
            f"A .npy file holds one array, but the outputs are {list(arrays)}. Save them as .npz."
        )
    with tooling.open_atomically(path) as file:
        if path.suffix == ".npy":
            return np.save(file, _as_standard_dtype(*arrays.values()))
        # `np.savez` takes the names as keywords, which can collide with its own parameters.
        with zipfile.ZipFile(file, "w") as archive:
            for name, y in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, _as_standard_dtype(y))


def _as_standard_dtype(y: np.ndarray) -> np.ndarray:
    """Converts `y` to a dtype that can be loaded without pickle or ml_dtypes."""
    if y.dtype == object:
        return y.astype(str)
    return y if y.dtype.type.__module__ == "numpy" else y.astype(np.float32)


def _summarize_output(name: str, y: np.ndarray) -> dict[str, object]:
    row: dict[str, object] = {
        "name": name,
        "type": "string" if y.dtype == object else y.dtype.name,
        "shape": list(y.shape),
    }
    if not y.size or y.dtype.kind in "OUc":
        return row
    with np.errstate(all="ignore"):
        return row | {
            key: reports.to_json_number(getattr(y.astype(float), key)())
            for key in ("min", "mean", "max")
        }
