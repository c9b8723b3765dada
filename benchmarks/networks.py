"""PyTorch networks with one output, and their export to ONNX."""

from collections.abc import Sequence
from pathlib import Path

import torch
import transformers

from benchmarks import inputs


class FirstOutput(torch.nn.Module):
    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, *arguments: torch.Tensor) -> torch.Tensor:
        return self.network(*arguments)[0]


def create_seeded_network(name: str) -> torch.nn.Module:
    """Returns a standard architecture with random weights that are identical in every process."""
    torch.manual_seed(0)
    match name:
        case "mobilenetv2":
            config = transformers.MobileNetV2Config(tf_padding=False, num_labels=1000)
            network = _update_batch_norm_statistics(
                transformers.MobileNetV2ForImageClassification(config)
            )
        case "resnet50":
            config = transformers.ResNetConfig(num_labels=1000)
            network = _update_batch_norm_statistics(
                _scale_residual_branches(transformers.ResNetForImageClassification(config))
            )
        case "resnet18":
            sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
            config = transformers.ResNetConfig(layer_type="basic", num_labels=1000, **sizes)
            network = _update_batch_norm_statistics(
                transformers.ResNetForImageClassification(config)
            )
        case "convnext":
            config = transformers.ConvNextConfig(layer_scale_init_value=0.5, num_labels=1000)
            network = transformers.ConvNextForImageClassification(config)
        case "efficientnet":
            sizes = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280}
            config = transformers.EfficientNetConfig(image_size=224, num_labels=1000, **sizes)
            network = _update_batch_norm_statistics(
                _reset_parameters(transformers.EfficientNetForImageClassification(config))
            )
        case "regnet":
            sizes = {"depths": [1, 3, 6, 6], "hidden_sizes": [48, 104, 208, 440]}
            config = transformers.RegNetConfig(groups_width=8, num_labels=1000, **sizes)
            network = _update_batch_norm_statistics(
                transformers.RegNetForImageClassification(config)
            )
        case "segformer":
            config = transformers.SegformerConfig(num_labels=21)
            network = transformers.SegformerForSemanticSegmentation(config)
        case "poolformer":
            config = transformers.PoolFormerConfig(layer_scale_init_value=0.5, num_labels=1000)
            network = transformers.PoolFormerForImageClassification(config)
        case "vit":
            config = transformers.ViTConfig(num_labels=1000)
            network = transformers.ViTForImageClassification(config)
        case "bert":
            network = transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False)
        case "whisper":  # The encoder of whisper-tiny, whose sizes are the defaults.
            network = transformers.WhisperModel(transformers.WhisperConfig()).encoder
    if name in ("vit", "bert", "whisper"):
        # Biases are initialized to zero, which a compiler would eliminate.
        for vector in (p for p in network.parameters() if p.ndim == 1):
            vector.data += 0.02 * torch.randn_like(vector)
    return FirstOutput(network).eval()


def _scale_residual_branches(resnet: torch.nn.Module) -> torch.nn.Module:
    """Scales residual branches down, as training does. At scale 1 they amplify rounding errors."""
    for name, parameter in resnet.named_parameters():
        if name.endswith("layer.2.normalization.weight"):
            torch.nn.init.constant_(parameter, 0.2)
    return resnet


def _reset_parameters(network: torch.nn.Module) -> torch.nn.Module:
    """Applies PyTorch's default initialization.

    The BatchNorm scales that transformers initializes are so small that the activations vanish.
    """
    for module in network.modules():
        getattr(module, "reset_parameters", bool)()
    return network


def _update_batch_norm_statistics(network: torch.nn.Module) -> torch.nn.Module:
    """Calibrates BatchNorm's statistics, whose initial values make the output constant."""
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        network.train()(torch.from_numpy(inputs.create_image_crops(16, seed=1)))
    return network


def export_network(
    network: torch.nn.Module,
    example: inputs.Feeds,
    output_path: Path,
    dynamic_axes: Sequence[int] = (0,),
) -> None:
    """Exports `network` to ONNX, with the `dynamic_axes` of every input left symbolic."""
    torch.onnx.export(
        network.eval(),
        tuple(map(torch.from_numpy, example.values())),
        output_path,
        dynamo=False,
        opset_version=17,
        input_names=list(example),
        output_names=["output"],
        dynamic_axes={"output": {0: "batch"}}
        | {name: {i: f"size_{i}" for i in dynamic_axes} for name in example},
    )


def export_faster_rcnn(output_path: Path) -> None:
    """Exports a seeded detector, with its resizing and post-processing, for any image size."""
    from torchvision.models import detection

    torch.manual_seed(0)
    network = detection.fasterrcnn_mobilenet_v3_large_320_fpn(
        weights_backbone=None, rpn_score_thresh=0
    )
    # Without fitted normalization statistics, all the scores would tie.
    _update_batch_norm_statistics(network.backbone)
    image = torch.from_numpy(inputs.create_image_feeds(300, 400)["image"])
    torch.onnx.export(
        network.eval(),
        ([image],),
        output_path,
        dynamo=False,
        opset_version=17,
        input_names=["image"],
        dynamic_axes={"image": {1: "height", 2: "width"}},
    )


def export_speech_network(output_path: Path) -> None:
    """Exports a small seeded wav2vec 2.0 with the dynamo exporter, for audio of any length."""
    torch.manual_seed(0)
    config = transformers.Wav2Vec2Config(
        hidden_size=384, num_hidden_layers=4, num_attention_heads=6, intermediate_size=1536
    )
    torch.onnx.export(
        FirstOutput(transformers.Wav2Vec2ForCTC(config)).eval(),
        (torch.from_numpy(inputs.create_waveform_feeds(16000)["input_values"]),),
        output_path,
        input_names=["input_values"],
        dynamic_shapes=(({1: "samples"},),),
        external_data=False,
    )


class _WithCache(FirstOutput):
    def forward(self, *arguments: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ids, mask, positions, *past = arguments
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        logits = self.network(ids, mask, positions, cache, use_cache=True).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def create_seeded_decoder() -> torch.nn.Module:
    """Returns the architecture of SmolLM2-135M in float16, with random weights."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)


def create_seeded_qwen3() -> transformers.PreTrainedModel:
    """Returns 8 of Qwen3-0.6B's 28 layers, with random weights and SmolLM2's vocabulary."""
    torch.manual_seed(0)
    config = transformers.Qwen3Config(
        vocab_size=49152,
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=8,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        tie_word_embeddings=True,
        eos_token_id=2,
    )
    return transformers.Qwen3ForCausalLM(config).to(torch.bfloat16)


def export_decoder(network: torch.nn.Module, output_path: Path) -> None:
    """Exports `network` with its key/value cache, using optimum's input and output names."""
    config = network.config
    layers = [f"{i}.{kind}" for i in range(config.num_hidden_layers) for kind in ("key", "value")]
    past = torch.zeros(2, config.num_key_value_heads, 3, config.head_dim, dtype=network.dtype)
    lengths = {"input_ids": 5, "attention_mask": 8, "position_ids": 5}
    example = {name: torch.ones(2, n, dtype=torch.int64) for name, n in lengths.items()}
    example |= {f"past_key_values.{layer}": past.clone() for layer in layers}
    outputs = ["logits", *(f"present.{layer}" for layer in layers)]
    torch.onnx.export(
        _WithCache(network).eval(),
        tuple(example.values()),
        output_path,
        dynamo=False,
        opset_version=17,
        input_names=list(example),
        output_names=outputs,
        dynamic_axes={name: {0: "batch", 1 + ("." in name): name} for name in (*example, *outputs)},
    )
