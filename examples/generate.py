"""Continue a text greedily with distilgpt2: `python examples/generate.py "Once upon a time"`.

It needs `pip install tokenizers`. The first run exports the model, and says what that needs.
"""

import argparse
import sys
import time

import numpy as np

import tensorize


def compile_decoder(workload):
    """One artifact for a prompt of any length, and one with kernels for a single token."""
    prompt = {"batch_size": 1, "sequence_length": "1..", "past_sequence_length": 0}
    step = {"batch_size": 1, "sequence_length": 1, "past_sequence_length": "1.."}
    return tensorize.compile(workload, shapes=prompt), tensorize.compile(workload, shapes=step)


def generate(first, step, prompt):
    """Yield the likeliest next token, for as long as the model has positions."""
    cache = {x.name: np.empty(x.shape, x.dtype) for x in first.inputs if x.name.startswith("past")}
    model, tokens, past = first, prompt, 0
    while True:
        total = past + len(tokens)
        inputs = {
            "input_ids": np.array([tokens], np.int64),
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(past, total, dtype=np.int64)[None],
        }
        outputs = model.run(inputs | cache)
        cache = {name: outputs[name.replace("past_key_values", "present")] for name in cache}
        model, tokens, past = step, [int(outputs["logits"][0, -1].argmax())], total
        yield tokens[0]


def main():
    from tokenizers import Tokenizer

    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("prompt")
    flags.add_argument("--tokens", type=int, default=40, help="the most to generate")
    arguments = flags.parse_args()
    tokenizer = Tokenizer.from_pretrained("distilbert/distilgpt2")
    end = tokenizer.token_to_id("<|endoftext|>")
    prompt = tokenizer.encode(arguments.prompt).ids or [end]
    stream = generate(*compile_decoder("distilgpt2"), prompt)
    start, made = time.perf_counter(), []
    while len(made) < arguments.tokens and end not in made[-1:]:
        made.append(next(stream))
    print(tokenizer.decode(prompt + made))
    print(f"{len(made) / (time.perf_counter() - start):.0f} tokens a second", file=sys.stderr)


if __name__ == "__main__":
    try:
        main()
    except tensorize.TensorizeError as error:
        sys.exit(f"error: {error}")
