"""Serializes XLA executables, for the disk cache and the autotuning process."""

import importlib
import pickle

import jax
import numpy as np
from jax.experimental import serialize_executable


def serialize_compiled(executable: jax.stages.Compiled) -> bytes:
    """Requires a newly compiled executable: a deserialized one loses its code on a CPU."""
    return pickle.dumps(serialize_executable.serialize(executable))


def register_ffi_targets(content: bytes, device: jax.Device) -> None:
    """Registers those of JAX's own targets that a serialized module or executable calls."""
    if b"mosaic_gpu" in content:  # The import registers the kernels' custom call target.
        importlib.import_module("jax.experimental.pallas.mosaic_gpu")
    if b"lapack_" in content:  # JAX loads LAPACK's functions when it first lowers one.
        with jax.default_device(device):
            jax.jit(jax.numpy.linalg.inv).lower(np.eye(4, dtype=np.float32))


def deserialize_compiled(content: bytes, device: jax.Device) -> jax.stages.Compiled:
    register_ffi_targets(content, device)
    image, in_tree, out_tree = pickle.loads(content)
    return serialize_executable.deserialize_and_load(
        image, in_tree, out_tree, backend=device.client, execution_devices=[device]
    )
