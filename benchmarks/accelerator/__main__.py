"""Checks and times jaxort on the GPU or TPU that JAX finds."""

import argparse
import importlib.metadata
import os
import re
import subprocess
import sys

import jax

from benchmarks.accelerator import calls, cases, decoding, kernels, search, whole_models

_TESTS = [
    f"tests/{name}"
    for name in (
        "kernels/accelerators_test.py",
        "cuda",
        "ort",
        "ops",
        "passes",
        "shapes",
        "runtime",
        "model_test.py",
    )
]
_PARTS = ["tests", "models", "decoding", "calls", "kernels", "search"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="part", help=f"any of {', '.join(_PARTS)}")
    parser.add_argument("--models", default=".*", help="a regular expression, such as 'bert.*'")
    arguments = parser.parse_args()
    selected_cases = [case for case in cases.ALL if re.fullmatch(arguments.models, str(case))]
    if not selected_cases or not set(arguments.parts) <= set(_PARTS):
        parser.error(f"the parts are {_PARTS}, and the models {list(map(str, cases.ALL))}")
    device = jax.devices()[0]
    if device.platform == "cpu":
        sys.exit("JAX finds no GPU or TPU. Install jaxort with its extra [cuda] or [tpu].")
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("jax", "torch")]
    print(device.device_kind, *versions, sep=", ")

    for part in arguments.parts or _PARTS:
        match part:
            case "tests":
                command = [sys.executable, "-m", "pytest", "-q", "-nauto", *_TESTS]
                subprocess.run(command, env=os.environ | {"JAX_PLATFORMS": ""}, check=True)
            case "models":
                whole_models.report_models(selected_cases)
            case "decoding":
                decoding.report_decoding()
            case "calls":
                calls.report_driver_calls()
            case "kernels":
                kernels.report_kernels()
            case "search":
                search.report_search_modes()


if __name__ == "__main__":
    main()
