"""Write the models in this folder: one seeded layer each, through both of PyTorch's exporters."""

import tempfile
from pathlib import Path

import onnx
import transformers

from tensorize.workloads.exports import export_decoder

COMMON = {"vocab_size": 100, "num_hidden_layers": 1, "initializer_range": 0.2}
CONFIGS = {
    "gpt2": transformers.GPT2Config(n_embd=32, n_head=2, n_positions=64, **COMMON),
    "llama": transformers.LlamaConfig(
        hidden_size=32, intermediate_size=48, num_attention_heads=4, num_key_value_heads=2, **COMMON
    ),
}

for name, config in CONFIGS.items():
    for exporter in "dynamo", "torchscript":
        transformers.set_seed(0)
        source = transformers.AutoModelForCausalLM.from_config(config)
        with tempfile.TemporaryDirectory() as scratch:
            export_decoder(source, f"{scratch}/model.onnx", dynamo=exporter == "dynamo")
            model = onnx.load(f"{scratch}/model.onnx")
        graph = model.graph
        # They hold stack traces, with the paths of the machine that ran this.
        for part in graph, *graph.node, *graph.input, *graph.output, *graph.value_info:
            part.ClearField("metadata_props")
            part.ClearField("doc_string")
        onnx.save(model, Path(__file__).with_name(f"{name}-{exporter}.onnx"))
