import importlib.resources
import json
import os
import pathlib
import re
import string
import subprocess
import sys
from unittest import mock

import numpy as np
import onnx
from absl.testing import parameterized

import jaxort
from tests import models


def run_example(name, *arguments, stdin=None):
    command = [sys.executable, pathlib.Path(__file__).parents[1] / "examples" / name, *arguments]
    result = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result.stdout


def make_decoder(vocabulary_size):
    """Returns one attention layer with the inputs and outputs of onnxruntime-genai's builder."""
    graph = """(int64[1, S] input_ids, int64[1, T] attention_mask,
                float[1, 1, P, 16] "past_key_values.0.key",
                float[1, 1, P, 16] "past_key_values.0.value")
            => (logits, "present.0.key", "present.0.value") <int32[1] one = {1}> {
        x = Gather(embedding, input_ids)  size = Size(attention_mask)
        total = Cast<to = 6>(size)  last = Sub(total, one)
        y, "present.0.key", "present.0.value" = com.microsoft.GroupQueryAttention
            <num_heads = 1, kv_num_heads = 1, do_rotary = 1>
            (x, x, x, "past_key_values.0.key", "past_key_values.0.value", last, total, cos, sin)
        z = Sub(y, x)  logits = MatMul(z, head)
    }"""
    rng = np.random.default_rng(0)
    angles = np.float32(np.arange(64)[:, None] * rng.random(8))
    embedding = rng.normal(0, 0.3, (vocabulary_size, 16)).astype(np.float32)
    head = rng.normal(size=(16, vocabulary_size)).astype(np.float32)
    tables = {"cos": np.cos(angles), "sin": np.sin(angles)}
    return models.parse_model(graph, embedding=embedding, head=head, **tables)


class ExamplesTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("whole_history", "messages", slice(None)),
        ("last_message", "messages[-1:]", slice(-1, None)),
    )
    def test_chat(self, template_messages, history):
        """If the template drops earlier messages, the cache is not a prefix of the next prompt."""
        letters, directory = string.ascii_lowercase, self.create_tempdir()
        model, questions, eos_token = make_decoder(len(letters)), ["hello", "again", "bye"], 25
        decoder = {"filename": "model.onnx", "num_key_value_heads": 1, "head_size": 16}
        decoder["inputs"] = {name: name for name in ("input_ids", "attention_mask")}
        vocabulary = {letter: i for i, letter in enumerate(letters)}
        for name, content in {
            "genai_config.json": {"model": {"decoder": decoder, "eos_token_id": [eos_token]}},
            "tokenizer_config.json": {"eos_token": letters[eos_token]},
            "tokenizer.json": {
                "version": "1.0",
                "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
                "decoder": {"type": "Fuse"},
            },
        }.items():
            directory.create_file(name, json.dumps(content))
        directory.create_file(
            "chat_template.jinja",
            "{% for m in " + template_messages + " %}{{ m.content + eos_token }}{% endfor %}",
        )
        onnx.save(model, pathlib.Path(directory, "model.onnx"))

        empty = np.zeros((1, 1, 0, 16), np.float32)
        past, messages = {f"past_key_values.0.{kind}": empty for kind in ("key", "value")}, []
        for question in questions:
            messages.append(question)
            prompt, reply = "".join(text + letters[eos_token] for text in messages[history]), ""
            for _ in range(5):
                ids = np.array([[vocabulary[letter] for letter in prompt + reply]])
                feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), **past}
                if (token := models.run_onnxruntime(model, feeds)[0][0, -1].argmax()) == eos_token:
                    break
                reply += letters[token]
            messages.append(reply)
        self.assertGreater(len(set("".join(messages[1::2]))), 3)
        self.enter_context(mock.patch.dict(os.environ, JAXORT_COMPILATION="background"))
        output = run_example("chat.py", directory, "5", stdin="\n".join(questions))
        self.assertEqual(output.split("\n"), [f"> {reply}" for reply in (*messages[1::2], "")])

    def test_fine_tune(self):
        path = self.create_tempfile().full_path
        before, after = map(int, re.findall(r"(\d+)% correct", run_example("fine_tune.py", path)))
        self.assertGreater(after, max(before + 20, 80))
        pixels = np.load(importlib.resources.files("jaxort.cli") / "digits.npz")[
            "pixels"
        ] / np.float32(16)
        (expected,) = models.run_onnxruntime(onnx.load(path), {"pixels": pixels})
        models.assert_close(jaxort.load(path, precision="float32")(pixels), expected, 2e-2)

    def test_saliency(self):
        rows = [line.split("|") for line in run_example("saliency.py").splitlines()]
        self.assertLen(rows, 8)
        self.assertIn("#", "".join(saliency for _, saliency in rows))

    def test_batch_with_vmap(self):
        numbers = np.float32(re.findall(r"[\d.]+", run_example("batch_with_vmap.py")))
        models.assert_close(numbers.reshape(3, 4).sum(1), np.ones(3, np.float32))

    def test_two_hosts(self):
        self.assertEqual(run_example("two_hosts.py").count("4 devices match one device"), 2)
