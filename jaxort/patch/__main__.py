"""Runs a Python program with jaxort in place of onnxruntime."""

import argparse
import runpy
import sys
from pathlib import Path

from jaxort.patch import patch_onnxruntime

parser = argparse.ArgumentParser(prog="python -m jaxort.patch", description=__doc__)
parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module")
parser.add_argument("program", nargs=argparse.PARSER, help="the program, and its arguments")
arguments = parser.parse_args()
program, *_ = sys.argv[:] = arguments.program

patch_onnxruntime()
if arguments.is_module:
    runpy.run_module(program, run_name="__main__", alter_sys=True)
elif Path(program).exists():
    sys.path[0] = str(Path(program).resolve().parent)
    runpy.run_path(program, run_name="__main__")
else:
    parser.error(f"there is no file {program}")
