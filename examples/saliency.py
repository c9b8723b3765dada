"""Shows which pixels of a digit its score depends on most. Part of the model is int8."""

import importlib.resources

import jax
import jax.numpy as jnp
import numpy as np

import jaxort

files = importlib.resources.files("jaxort.cli")
model = jaxort.load(files / "digits.onnx")
image = np.load(files / "digits.npz")["pixels"][:1] / np.float32(16)

saliency = abs(jax.grad(lambda x: jnp.log(model(x).max()))(image))


def render_image(x: np.ndarray) -> list[str]:
    shades = np.array(list(" .:*#"))[np.rint(4 * x.reshape(8, 8) / x.max()).astype(int)]
    return ["".join(row.repeat(2)) for row in shades]


for left, right in zip(render_image(image), render_image(np.asarray(saliency)), strict=True):
    print(left, "|", right)
