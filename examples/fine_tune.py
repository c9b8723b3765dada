"""Fine-tunes the demo's classifier on mirrored digits with Optax, and saves it as ONNX."""

import importlib.resources
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxort

files = importlib.resources.files("jaxort.cli")
model = jaxort.load(files / "digits.onnx")
digits = np.load(files / "digits.npz")
images = digits["pixels"].reshape(-1, 8, 8)[..., ::-1].reshape(-1, 64) / np.float32(16)
labels = digits["labels"]
optimizer = optax.adam(1e-2)


def compute_loss(params: dict[str, jax.Array]) -> jax.Array:
    probabilities = model.apply(params, images)
    return -jnp.log(probabilities[np.arange(len(labels)), labels] + 1e-9).mean()


@jax.jit
def update_params(params: dict[str, jax.Array], state: optax.OptState) -> tuple:
    updates, state = optimizer.update(jax.grad(compute_loss)(params), state)
    return optax.apply_updates(params, updates), state


params = model.params
state = optimizer.init(params)
for _ in range(60):
    params, state = update_params(params, state)

path = sys.argv[1] if sys.argv[1:] else "mirrored_digits.onnx"
model.save(path, params)
for name, variant in ("before", model), ("after", jaxort.load(path)):
    print(f"{name}: {(variant(images).argmax(1) == labels).mean():.0%} correct")
