"""Type aliases that several packages share."""

from typing import Any

import jax
import numpy as np

# A NumPy array on the host, or a JAX array on the device.
type Array = jax.Array | np.ndarray
# Nested containers of arrays, which a static type cannot describe.
type PyTree = Any
