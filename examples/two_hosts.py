"""Splits a batch over two processes of two CPU devices each, and compares with one device.

It starts both on this machine. On a cluster, `jax.distributed.initialize()` needs no arguments.
"""

import importlib.resources
import socket
import subprocess
import sys

import jax
import numpy as np

import jaxort


def run_worker(address: str, process_index: int) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address,
        2,
        process_index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    files = importlib.resources.files("jaxort.cli")
    sharded = jaxort.InferenceSession(files / "digits.onnx", devices=jax.devices())
    unsharded = jaxort.InferenceSession(files / "digits.onnx")
    images = np.load(files / "digits.npz")["pixels"] / np.float32(16)
    for batch_size in 8, 7, 21:  # Every process feeds the whole batch, and gets the whole result.
        feeds = {"pixels": images[:batch_size]}
        np.testing.assert_allclose(sharded.run(None, feeds), unsharded.run(None, feeds), atol=1e-4)
    print(f"Process {process_index}: {jax.device_count()} devices match one device.")


if sys.argv[1:]:
    run_worker(sys.argv[1], int(sys.argv[2]))
else:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    workers = [subprocess.Popen([sys.executable, __file__, address, n]) for n in "01"]
    sys.exit(any([worker.wait() for worker in workers]))  # noqa: C419
