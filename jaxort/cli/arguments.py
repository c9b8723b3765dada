"""Command-line options that several commands share, and the sessions and feeds built from them."""

import argparse
import difflib
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
import onnx

import jaxort
from jaxort import errors, tooling
from jaxort.benchmarking import baseline

_PROVIDERS_BY_DEVICE = {
    name.removesuffix("ExecutionProvider").lower(): name for name in jaxort.get_all_providers()
}


def parse_positive_int(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return value


def parse_shape(text: str) -> list[int]:
    if not all(n.isdecimal() for n in text.split("x")):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 4 or 1x3x224x224")
    return list(map(int, text.split("x")))


def _parse_named_size(text: str) -> tuple[str, list[int]]:
    name, _, sizes = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form batch=4 or x=1x3x224x224")
    return name, parse_shape(sizes)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="an .onnx file")
    add_session_arguments(parser)


def add_session_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", choices=_PROVIDERS_BY_DEVICE, help="by default the first available of these")
    add("--precision", choices=["float32", "tensorfloat32", "bfloat16"])
    add("--kernels", choices=["auto", "pallas", "xla"], default="auto")
    add(
        "--conv-algo-search",
        choices=["EXHAUSTIVE", "HEURISTIC", "DEFAULT"],
        type=str.upper,
        help="how convolution algorithms are selected on a GPU",
    )
    add(
        "--threads", type=parse_positive_int, default=0, help="the maximum number of kernel threads"
    )


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-i",
        "--input",
        action="append",
        default=[],
        metavar="[NAME=]FILE",
        help="a .npy, .npz or .pb file; inputs without one are random",
    )
    add("--seed", type=int, default=0, help="the seed of the random inputs")


def add_feed_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    parser.add_argument(
        "--size",
        action="append",
        default=[],
        type=_parse_named_size,
        metavar="NAME=N[xN...]",
        help="the size of a named axis, by default 1, or the whole shape of a random input",
    )


def select_provider(args: argparse.Namespace) -> tuple[str, dict[str, str]]:
    """Returns the name and the options of the execution provider that `args` selects."""
    name = _PROVIDERS_BY_DEVICE.get(args.device) or jaxort.get_available_providers()[0]
    # The CPU is always available, and listing the providers would initialize the accelerators.
    if args.device != "cpu" and name not in jaxort.get_available_providers():
        raise errors.InvalidArgument(f"There is no device {args.device}:0 here.")
    uses_search = args.conv_algo_search and name == "CUDAExecutionProvider"
    return name, {"cudnn_conv_algo_search": args.conv_algo_search} if uses_search else {}


def create_session(
    args: argparse.Namespace,
    model: str | None = None,
    compilation: str = "blocking",
    cache: jaxort.CacheConfig | None = None,
) -> jaxort.InferenceSession:
    """By default the first call compiles, so that all calls run the same, final program."""
    return jaxort.InferenceSession(
        model or args.model,
        jaxort.SessionOptions(intra_op_num_threads=args.threads),
        [select_provider(args)],
        precision=args.precision,
        kernels=args.kernels,
        compilation=compilation,
        cache=cache or jaxort.CacheConfig(),
    )


def create_baseline_runner(
    args: argparse.Namespace, model: str, *, avoid_saturation: bool = False
) -> baseline.Runner:
    return baseline.create_runner(
        model, select_provider(args), args.threads, avoid_saturation=avoid_saturation
    )


def create_feeds(
    args: argparse.Namespace, session: jaxort.InferenceSession
) -> dict[str, np.ndarray]:
    """Returns the arrays from `--input`, and a random array for each other input of `session`.

    An array without a name goes to the first input that has no array yet.
    """
    inputs = {info.name: info for info in tooling.SessionInspector(session).inputs}
    feeds: dict[str, np.ndarray] = {}
    unnamed_arrays = []
    for text in args.input:
        name, _, file = (
            ("", "", text) if "=" not in text or Path(text).exists() else _split_input(text, inputs)
        )
        for stored_name, x in _read_arrays(Path(file)).items():
            if input_name := name or (
                stored_name if stored_name in inputs or file.endswith(".npz") else ""
            ):
                feeds[input_name] = x
            else:
                unnamed_arrays.append(x)
    if len(unnamed_arrays) > len(unfed_names := [name for name in inputs if name not in feeds]):
        raise errors.InvalidArgument(f"-i gives more arrays than the inputs {list(inputs)}.")
    feeds.update(zip(unfed_names, unnamed_arrays, strict=False))

    sizes = {
        n: [size]
        for name, x in feeds.items()
        if name in inputs
        for n, size in zip(inputs[name].shape or (), x.shape, strict=False)
    }
    axis_names = {n for info in inputs.values() for n in info.shape or () if isinstance(n, str)}
    for name, _ in args.size:
        _check_size_name(name, [*inputs, *axis_names])
    for name, size in args.size:
        if name not in inputs and len(size) > 1:
            raise errors.InvalidArgument(f"--size gives the axis {name!r} the shape {size}.")
        if (actual := list(feeds[name].shape) if name in feeds else sizes.get(name, size)) != size:
            raise errors.InvalidArgument(f"--size gives {name} as {size}, but -i has {actual}.")
    rng, sizes = np.random.default_rng(args.seed), sizes | dict(args.size)
    return {
        name: _generate_input(info, sizes, rng)
        for name, info in inputs.items()
        if name not in feeds
    } | feeds


def _check_size_name(name: str, known_names: Collection[str]) -> None:
    if name not in known_names:
        suggestions = " or ".join(map(repr, difflib.get_close_matches(name, known_names)))
        hint = f" Did you mean {suggestions}?" if suggestions else ""
        raise errors.InvalidArgument(
            f"--size names the input or axis {name!r}, which the model lacks.{hint}"
        )


def _split_input(text: str, names: Collection[str]) -> tuple[str, str, str]:
    """Splits NAME=FILE. Both parts may contain "=", so the longest matching name is used."""
    if longest_name := max(
        (name for name in names if text.startswith(f"{name}=")), key=len, default=""
    ):
        return longest_name, "=", text[len(longest_name) + 1 :]
    return text.partition("=")


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Returns the arrays in `path` by their stored names. The name for a .npy file is empty."""
    with (
        path.open("rb") as file,
        errors.wrap_errors(errors.InvalidArgument, f"{path} holds no tensors"),
    ):
        if path.suffix == ".pb":
            tensor = onnx.load_tensor(file)
            if onnx.external_data_helper.uses_external_data(tensor):
                raise ValueError("its data is in another file")
            return {tensor.name: onnx.numpy_helper.to_array(tensor)}
        if not file.peek().startswith((np.lib.format.MAGIC_PREFIX, b"PK")):
            raise ValueError("it is not a .npy, .npz or .pb file")
        content = np.load(file)
        return {"": content} if isinstance(content, np.ndarray) else dict(content)


def _generate_input(
    info: tooling.ValueInfo, sizes: Mapping[int | str | None, list[int]], rng: np.random.Generator
) -> np.ndarray:
    """Returns normally distributed floats, or integers of 1: a valid index, length and mask."""
    if not info.type.startswith("tensor(") or (info.shape is None and info.name not in sizes):
        raise errors.InvalidArgument(
            f"Cannot generate the input {info.name!r}: it is {info.type} with an unknown shape."
        )
    shape = sizes.get(info.name) or [
        n if isinstance(n, int) else sizes.get(n or "", [1])[0] for n in info.shape or ()
    ]
    tooling.check_tensor_size(shape, 8)
    dtype = info.element_type.numpy()
    if info.element_type.is_floating_point():
        return np.asarray(rng.standard_normal(shape)).astype(dtype)
    return np.full(shape, "a" if dtype.kind == "O" else 1, dtype)
