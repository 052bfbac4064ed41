"""Export a model from Hugging Face with PyTorch: `python exports.py KIND REPOSITORY PATH`.

It runs as a process of its own, so that PyTorch's memory and threads go when it is done.
"""

import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

# A tensor's example, and the names of its axes that vary.
Input = tuple[torch.Tensor, Mapping[int, str]]
_TOKENS = {0: "batch_size", 1: "sequence_length"}


def classifier(repository: str, path: str) -> None:
    model = transformers.AutoModelForImageClassification.from_pretrained(repository)
    inputs: dict[str, Input] = {"pixel_values": (torch.zeros(1, 3, 224, 224), {})}
    _export(model, lambda x: model(x).logits, inputs, ["logits"], path)


def speech_encoder(repository: str, path: str) -> None:
    model = transformers.AutoModel.from_pretrained(repository).encoder
    features = torch.zeros(1, model.config.num_mel_bins, 2 * model.config.max_source_positions)
    inputs: dict[str, Input] = {"input_features": (features, {})}
    _export(model, lambda x: model(x).last_hidden_state, inputs, ["last_hidden_state"], path)


def text_encoder(repository: str, path: str) -> None:
    model = transformers.AutoModel.from_pretrained(repository)
    names = ("input_ids", "attention_mask", "token_type_ids")

    def encode(*tensors: torch.Tensor) -> torch.Tensor:
        return model(**dict(zip(names, tensors, strict=True))).last_hidden_state

    inputs = {name: (torch.ones(2, 5, dtype=torch.int64), _TOKENS) for name in names}
    _export(model, encode, inputs, ["last_hidden_state"], path)


def decoder(repository: str, path: str) -> None:
    export_decoder(transformers.AutoModelForCausalLM.from_pretrained(repository), path)


def detector(_: str, path: str) -> None:
    """DETR's architecture, with seeded weights: its published backbone would need `timm`."""
    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(out_features=["stage4"])
    config = transformers.DetrConfig(
        use_timm_backbone=False,
        use_pretrained_backbone=False,
        backbone=None,
        backbone_config=backbone,
    )
    model = transformers.DetrForObjectDetection(config)
    axes = {0: "batch_size", 2: "height", 3: "width"}
    inputs: dict[str, Input] = {"pixel_values": (torch.zeros(2, 3, 256, 320), axes)}
    _export(model, lambda x: model(x)[:2], inputs, ["logits", "pred_boxes"], path, dynamo=False)


def merged_decoder(repository: str, path: str) -> None:
    """Optimum's, in which an `If` chooses between the first step and a step with a cache."""
    from optimum.exporters.onnx import main_export

    is_speech = transformers.AutoConfig.from_pretrained(repository).model_type == "whisper"
    task = "automatic-speech-recognition" if is_speech else "text2text-generation"
    with tempfile.TemporaryDirectory(dir=Path(path).parent) as folder:
        main_export(repository, folder, f"{task}-with-past", do_validation=False)
        Path(folder, "decoder_model_merged.onnx").rename(path)


def export_decoder(model: Any, path: str, dynamo: bool = True) -> None:
    """With its key-value cache as inputs and outputs, under the names that Optimum gives them."""
    config, (batch, length, past) = model.config, (2, 3, 5)
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    width = config.hidden_size // config.num_attention_heads
    parts = [f"{n}.{part}" for n in range(config.num_hidden_layers) for part in ("key", "value")]

    def step(ids: Any, mask: Any, positions: Any, *cached: Any) -> tuple[torch.Tensor, ...]:
        cache = transformers.DynamicCache()
        for layer in range(config.num_hidden_layers):
            cache.update(cached[2 * layer], cached[2 * layer + 1], layer)
        logits = model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache)[0]
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    mask = torch.ones(batch, past + length, dtype=torch.int64)
    inputs: dict[str, Input] = {
        "input_ids": (torch.ones(batch, length, dtype=torch.int64), _TOKENS),
        "attention_mask": (mask, {0: "batch_size", 1: "total_sequence_length"}),
        "position_ids": (torch.arange(past, past + length).repeat(batch, 1), _TOKENS),
    }
    for part in parts:
        axes = {0: "batch_size", 2: "past_sequence_length"}
        inputs[f"past_key_values.{part}"] = torch.zeros(batch, heads, past, width), axes
    _export(model, step, inputs, ["logits", *(f"present.{x}" for x in parts)], path, dynamo)


def _export(
    model: torch.nn.Module,
    function: Callable[..., Any],
    inputs: Mapping[str, Input],
    outputs: Sequence[str],
    path: str,
    dynamo: bool = True,
) -> None:
    class Exported(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *tensors: torch.Tensor) -> Any:
            return function(*tensors)

    axes = {name: dict(varying) for name, (_, varying) in inputs.items()}
    options: dict[str, Any] = {}
    if any(axes.values()):
        options = {"dynamic_shapes": (tuple(axes.values()),)} if dynamo else {"dynamic_axes": axes}
    torch.onnx.export(
        Exported().eval(),
        tuple(example for example, _ in inputs.values()),
        path,
        input_names=list(inputs),
        output_names=list(outputs),
        dynamo=dynamo,
        external_data=True,
        verbose=False,
        **options,
    )


if __name__ == "__main__":
    kinds = classifier, speech_encoder, text_encoder, decoder, detector, merged_decoder
    {x.__name__: x for x in kinds}[sys.argv[1]](*sys.argv[2:])
