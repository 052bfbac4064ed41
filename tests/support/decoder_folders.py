"""Small language models with random weights, in the folders that the two exporters write."""

import json

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL = ["<|end|>", "<|user|>", "<|model|>"]
VOCABULARY, WIDTH, HEADS, KV_HEADS, DEPTH, INNER, LAYERS = 272, 64, 4, 2, 16, 96, 2
TEMPLATE = (
    "{% for m in messages %}{{ '<|model|>' if m.role == 'assistant' else '<|user|>' }}"
    "{{ m.content }}{{ eos_token }}\n{% endfor %}{% if add_generation_prompt %}<|model|>{% endif %}"
)
MICROSOFT = {"domain": "com.microsoft"}


def tokenizer():
    """A token for each byte, after the special ones."""
    alphabet = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    made = Tokenizer(models.BPE({x: at for at, x in enumerate(alphabet)}, []))
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = decoders.ByteLevel()
    made.add_special_tokens(SPECIAL)
    return made


class Graph:
    def __init__(self, bits, level, dtype):
        self.nodes, self.constants, self.inputs, self.outputs = [], {}, {}, []
        self.bits, self.level, self.dtype = bits, level, dtype
        self.random = np.random.default_rng(0)

    def add(self, operator, *inputs, results=1, **attributes):
        """Inputs are names or constants. `results` is a count, or their names."""
        name = f"{operator}{len(self.nodes)}"
        names = [f"{name}.{at}" for at in range(results)] if isinstance(results, int) else results
        given = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(helper.make_node(operator, given, names, name, **attributes))
        return names[0] if len(names) == 1 else names

    def constant(self, value):
        array = np.asarray(value)
        array = array.astype(self.dtype) if array.dtype.kind == "f" else array
        self.constants[name := f"constant{len(self.constants)}"] = array
        return name

    def gains(self):
        return self.random.uniform(0.5, 1.5, WIDTH)

    def matrix(self, rows, depth):
        """Floats, or the codes and the scales."""
        if not self.bits:
            return self.random.normal(0, depth**-0.5, (rows, depth))
        codes = self.random.integers(0, 256, (rows, depth // 32, 4 * self.bits), "uint8")
        scales = self.random.uniform(2, 4, (rows, depth // 32)) / 2**self.bits / depth**0.5
        return codes, scales

    def product(self, x, matrix, **result):
        if not self.bits:
            return self.add("MatMul", x, matrix.T, **result)
        rows, blocks = matrix[1].shape
        sizes = {"N": rows, "K": 32 * blocks, "bits": self.bits, "block_size": 32}
        return self.add(
            "MatMulNBits", x, *matrix, accuracy_level=self.level, **sizes, **MICROSOFT, **result
        )

    def linear(self, x, rows, depth=WIDTH):
        return self.product(x, self.matrix(rows, depth))

    def embedded(self, table):
        if not self.bits:
            return self.add("Gather", table, "input_ids")
        sizes = {"bits": self.bits, "block_size": 32, "gather_axis": 0, "quantize_axis": 1}
        codes = table[0].reshape(VOCABULARY, -1)
        return self.add("GatherBlockQuantized", codes, "input_ids", table[1], **sizes, **MICROSOFT)

    def gated(self, x):
        gate, up = self.linear(x, INNER), self.linear(x, INNER)
        return self.linear(
            self.add("Mul", self.add("Mul", gate, self.add("Sigmoid", gate)), up), WIDTH, INNER
        )

    def caches(self, layer, depth):
        pasts = [f"past_key_values.{layer}.{x}" for x in ("key", "value")]
        self.inputs |= dict.fromkeys(pasts, ("batch_size", KV_HEADS, "past_sequence_length", depth))
        self.outputs += (presents := [f"present.{layer}.{x}" for x in ("key", "value")])
        return pasts, presents

    def model(self):
        floats = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        inputs = [
            helper.make_tensor_value_info(name, floats if shape[2:] else TensorProto.INT64, shape)
            for name, shape in self.inputs.items()
        ]
        outputs = [
            helper.make_tensor_value_info(x, floats, None) for x in ["logits", *self.outputs]
        ]
        constants = [numpy_helper.from_array(x, name) for name, x in self.constants.items()]
        graph = helper.make_graph(self.nodes, "decoder", inputs, outputs, constants)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def _angles(context):
    return np.outer(np.arange(context), 1e4 ** -np.linspace(0, 1, DEPTH // 2, endpoint=False))


def _as_onnxruntime_builds(g, context, **attention):
    g.inputs = {
        "input_ids": ("batch_size", "sequence_length"),
        "attention_mask": ("batch_size", "total_sequence_length"),
    }
    last = g.add("Sub", g.add("ReduceSum", "attention_mask", [1], keepdims=0), [1])
    total = g.add("Gather", g.add("Shape", "attention_mask"), 1)
    lengths = [g.add("Cast", x, to=TensorProto.INT32) for x in (last, total)]
    tables = [g.constant(f(_angles(context))) for f in (np.cos, np.sin)]
    table = g.matrix(VOCABULARY, WIDTH)
    stream = g.embedded(table)
    x = g.add("SimplifiedLayerNormalization", stream, g.gains(), axis=-1, epsilon=1e-5)

    def added(stream, more):
        names = [f"normed{len(g.nodes)}", "", "", f"sum{len(g.nodes)}"]
        g.add(
            "SkipSimplifiedLayerNormalization",
            stream,
            more,
            g.gains(),
            results=names,
            epsilon=1e-5,
            **MICROSOFT,
        )
        return names[0], names[3]

    for layer in range(LAYERS):
        pasts, presents = g.caches(layer, "kv_cache_dim")
        packed = g.linear(x, (HEADS + 2 * KV_HEADS) * DEPTH)
        heads = {"num_heads": HEADS, "kv_num_heads": KV_HEADS, "do_rotary": 1, **attention}
        results = [f"attended{layer}", *presents]
        g.add(
            "GroupQueryAttention",
            packed,
            "",
            "",
            *pasts,
            *lengths,
            *tables,
            results=results,
            **heads,
            **MICROSOFT,
        )
        x, stream = added(stream, g.linear(results[0], WIDTH))
        x, stream = added(stream, g.gated(x))
    g.product(x, table, results=["logits"])


def _as_optimum_exports(g, context):
    g.inputs = {
        "input_ids": ("batch_size", "sequence_length"),
        "attention_mask": ("batch_size", "past_sequence_length + sequence_length"),
        "position_ids": ("batch_size", "sequence_length"),
    }
    table = g.matrix(VOCABULARY, WIDTH)
    stream = g.embedded(table)
    past = g.add("Gather", g.add("Shape", "past_key_values.0.key"), 2)
    total = g.add("Gather", g.add("Shape", "attention_mask"), 1)
    queries = g.add("Unsqueeze", g.add("Range", past, total, 1), [1])
    kept = g.add("Unsqueeze", g.add("Cast", "attention_mask", to=TensorProto.BOOL), [1, 2])
    in_sight = g.add("And", g.add("LessOrEqual", g.add("Range", 0, total, 1), queries), kept)
    mask = g.add("Where", in_sight, 0.0, -np.inf)
    cos, sin = (
        g.add("Unsqueeze", g.add("Gather", f(np.tile(_angles(context), 2)), "position_ids"), [1])
        for f in (np.cos, np.sin)
    )

    def normed(x):
        mean = g.add("ReduceMean", g.add("Mul", x, x), [-1])
        return g.add("Mul", g.add("Div", x, g.add("Sqrt", g.add("Add", mean, 1e-5))), g.gains())

    def heads(x, count):
        split = g.add("Reshape", g.linear(x, count * DEPTH), [0, 0, count, DEPTH])
        return g.add("Transpose", split, perm=[0, 2, 1, 3])

    def rotated(x):
        low, high = g.add("Split", x, results=2, axis=-1, num_outputs=2)
        turned = g.add("Concat", g.add("Neg", high), low, axis=-1)
        return g.add("Add", g.add("Mul", x, cos), g.add("Mul", turned, sin))

    def repeated(x):
        spread = g.add("Expand", g.add("Unsqueeze", x, [2]), [1, 1, HEADS // KV_HEADS, 1, 1])
        shape = g.add(
            "Concat", g.add("Shape", x, end=1), [HEADS], g.add("Shape", x, start=2), axis=0
        )
        return g.add("Reshape", spread, shape)

    for layer in range(LAYERS):
        (pasts, presents), x = g.caches(layer, DEPTH), normed(stream)
        q, new = rotated(heads(x, HEADS)), (rotated(heads(x, KV_HEADS)), heads(x, KV_HEADS))
        k, v = (
            repeated(g.add("Concat", *pair, axis=-2, results=[name]))
            for *pair, name in zip(pasts, new, presents, strict=True)
        )
        scores = g.add(
            "Mul", g.add("MatMul", q, g.add("Transpose", k, perm=[0, 1, 3, 2])), DEPTH**-0.5
        )
        attended = g.add("MatMul", g.add("Softmax", g.add("Add", scores, mask)), v)
        joined = g.add("Reshape", g.add("Transpose", attended, perm=[0, 2, 1, 3]), [0, 0, WIDTH])
        stream = g.add("Add", stream, g.linear(joined, WIDTH))
        stream = g.add("Add", stream, g.gated(normed(stream)))
    g.product(normed(stream), table, results=["logits"])


def write(path, kind="genai", bits=None, level=0, context=700, dtype="float32", **attention):
    """With `bits`, its weights are codes, and `level` is their accuracy level."""
    path.mkdir(exist_ok=True)
    graph = Graph(bits, level, dtype)
    (_as_onnxruntime_builds if kind == "genai" else _as_optimum_exports)(
        graph, context, **attention
    )
    onnx.save(graph.model(), path / "model.onnx")
    decoder = {"filename": "model.onnx", "head_size": DEPTH}
    configs = {
        "genai": {"model": {"context_length": context, "eos_token_id": 0, "decoder": decoder}},
        "optimum": {"max_position_embeddings": context, "eos_token_id": [0]},
    }
    (path / f"{'genai_' * (kind == 'genai')}config.json").write_text(json.dumps(configs[kind]))
    (path / "tokenizer_config.json").write_text(json.dumps({"eos_token": SPECIAL[0]}))
    (path / "chat_template.jinja").write_text(TEMPLATE)
    tokenizer().save(str(path / "tokenizer.json"))
    return path


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(len(SPECIAL), 259, count).tolist()
