"""Chats with a model from onnxruntime-genai's builder: python chat.py DIRECTORY [MAX_TOKENS]."""

import json
import pathlib
import sys

import jinja2.sandbox
import numpy as np
import tokenizers

import jaxort

directory, max_token_count = pathlib.Path(sys.argv[1]), int([*sys.argv, 256][2])
config = json.loads((directory / "genai_config.json").read_bytes())["model"]
special_tokens = json.loads((directory / "tokenizer_config.json").read_bytes())
environment = jinja2.sandbox.SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
template = environment.from_string((directory / "chat_template.jinja").read_text("utf-8"))
tokenizer = tokenizers.Tokenizer.from_file(str(directory / "tokenizer.json"))
tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From version 1.
session = jaxort.InferenceSession(directory / (decoder := config["decoder"])["filename"])

to_ort_value = jaxort.OrtValue.ortvalue_from_numpy
past_inputs = [x for x in session.get_inputs() if x.name.startswith("past_key_values")]
past_names = [x.name for x in past_inputs]
output_names = ["logits", *(name.replace("past_key_values", "present") for name in past_names)]
dtype = np.float16 if past_inputs[0].type == "tensor(float16)" else np.float32
empty = np.zeros((1, decoder["num_key_value_heads"], 0, decoder["head_size"]), dtype)
messages, cached_ids, cache = [], [], []


def predict_token(ids: list[int]) -> int:
    """Returns the likeliest token after `ids`, and runs only those that are not in `cache`."""
    global cached_ids, cache
    if not cached_ids or ids[:-1][: len(cached_ids)] != cached_ids:
        cached_ids, cache = [], [to_ort_value(empty) for _ in past_names]
    positions = np.arange(len(ids))[None]
    arrays = {"input_ids": np.array([ids]), "position_ids": positions}
    arrays = {name: x[:, len(cached_ids) :] for name, x in arrays.items()}
    arrays["attention_mask"] = np.ones_like(positions)
    feeds = {name: to_ort_value(x) for name, x in arrays.items() if name in decoder["inputs"]}
    feeds.update(zip(past_names, cache, strict=True))
    (logits, *cache), cached_ids = session.run_with_ort_values(output_names, feeds), ids
    return int(logits.numpy()[0, -1].argmax())


print("> ", end="", flush=True)
for line in sys.stdin:
    messages.append({"role": "user", "content": line.strip()})
    prompt = template.render(special_tokens, messages=messages, add_generation_prompt=True)
    prompt_ids, reply_ids, reply = tokenizer.encode(prompt, add_special_tokens=False).ids, [], ""
    for _ in range(max_token_count):
        if np.isin(token := predict_token(prompt_ids + reply_ids), config["eos_token_id"]):
            break
        reply_ids.append(token)
        text = tokenizer.decode(reply_ids).rstrip("\ufffd")  # A character may span tokens.
        print(text[len(reply) :], end="", flush=True)
        reply = text
    messages.append({"role": "assistant", "content": reply})
    print("\n> ", end="", flush=True)
