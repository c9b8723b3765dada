"""Times a forward and backward pass against eager PyTorch, and compares the gradients."""

import argparse
import copy
import functools
from collections.abc import Callable, Mapping

import jax
import numpy as np
import torch
import transformers

import jaxort
from benchmarks import inputs, models, timing
from benchmarks.inputs import Feeds

_NETWORKS = {
    "minilm": (transformers.AutoModel, "sentence-transformers/all-MiniLM-L6-v2"),
    "resnet50": (transformers.AutoModelForImageClassification, "microsoft/resnet-50"),
}
_WORKLOADS: dict[str, tuple[str, Callable[[], Feeds]]] = {
    "minilm-8x128": ("minilm", functools.partial(inputs.create_token_feeds, 8, 128)),
    "minilm-16x40": ("minilm", functools.partial(inputs.create_token_feeds, 16, 40)),
    "minilm-1x16": ("minilm", functools.partial(inputs.create_token_feeds, 1, 16)),
    "resnet50-batch4": ("resnet50", functools.partial(inputs.create_pixel_feeds, 4)),
}


def measure_training_step(name: str, feeds: Feeds, rounds: int) -> dict[str, float]:
    """Differentiates mean(sin(first output)). Errors are relative to PyTorch in float64."""
    model_class, repository = _NETWORKS[name]
    network = model_class.from_pretrained(repository, dtype="float32").eval()
    for module in network.modules():  # ONNX cannot mark the padding embedding as frozen.
        if isinstance(module, torch.nn.Embedding):
            module.padding_idx = None
    model = jaxort.load(models.get_model_path(name))
    images = {key: x for key, x in feeds.items() if x.dtype.kind == "f"}

    @jax.jit
    @functools.partial(jax.grad, argnums=(0, 1))
    def compute_gradients(
        params: Mapping[str, jax.Array], images: Feeds, feeds: Feeds
    ) -> jax.Array:
        return jax.numpy.sin(model.apply(params, **feeds | images)).mean()

    def run_jaxort() -> tuple[dict[str, jax.Array], dict[str, jax.Array]]:
        return jax.block_until_ready(compute_gradients(model.params, images, feeds))

    param_gradients, image_gradients = run_jaxort()
    actual = _match_gradients(model.params, param_gradients, network) | image_gradients
    expected, baseline = (
        _compute_torch_gradients(variant, feeds)
        for variant in (copy.deepcopy(network).double(), network)
    )
    error, baseline_error = (
        timing.compute_relative_error(
            *(
                np.concatenate([gradients[key] for key in actual], None)
                for gradients in (candidate, expected)
            )
        )
        for candidate in (actual, baseline)
    )
    # Rounding changes the sign of a few Relu inputs, in PyTorch too.
    assert error < max(1e-4, 3 * baseline_error), f"The gradients of {name} differ by {error}."
    runs = {
        "jaxort": run_jaxort,
        "torch": functools.partial(_compute_torch_gradients, network, feeds),
    }
    timer = timing.time_interleaved(runs, rounds=rounds, burst_seconds=0.5, pause_seconds=0.1)
    return {
        "ms": 1000 * timer.compute_median_seconds("jaxort"),
        "x PyTorch": timer.compute_speedup("jaxort", "torch"),
        "gradients compared": len(actual),
        "error": error,
        "PyTorch's error": baseline_error,
    }


def _compute_torch_gradients(
    network: transformers.PreTrainedModel, feeds: Feeds
) -> dict[str, np.ndarray]:
    tensors = {key: torch.from_numpy(x) for key, x in feeds.items()}
    images = {
        key: x.to(network.dtype).requires_grad_()
        for key, x in tensors.items()
        if x.is_floating_point()
    }
    network.zero_grad()
    network(**tensors | images)[0].sin().mean().backward()
    leaves = dict(network.named_parameters()) | images
    return {key: x.grad.numpy() for key, x in leaves.items() if x.grad is not None}


def _match_gradients(
    params: Mapping[str, jax.Array], gradients: Mapping[str, jax.Array], network: torch.nn.Module
) -> dict[str, np.ndarray]:
    """Returns `gradients` under PyTorch's parameter names.

    Weights are matched by content, since the exporter renames and transposes them, and folds some.
    """
    names = {x.detach().numpy().tobytes(): name for name, x in network.named_parameters()}
    return {
        names[content]: transform(gradients[name])
        for name, x in params.items()
        for transform in (np.asarray, np.transpose)
        if (content := transform(np.asarray(x)).tobytes()) in names
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(_WORKLOADS)}")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    cases = {name: _WORKLOADS[name] for name in arguments.workloads or _WORKLOADS}
    timing.print_table(
        {
            name: measure_training_step(model, feeds(), arguments.rounds)
            for name, (model, feeds) in cases.items()
        }
    )


if __name__ == "__main__":
    main()
