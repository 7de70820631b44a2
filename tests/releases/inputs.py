"""The text, chats, tasks and starting model from which a release's examples are trained."""

import json
import random
from pathlib import Path

WHO = ["the heron", "a ferryman", "the miller", "one otter", "her brother"]
DOES = ["mends", "carries", "hides", "weighs", "paints"]
WHAT = ["the net.", "a blue oar.", "three sacks.", "the café’s sign.", "an old map."]

TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)

SCRIPT = '''"""Counts its steps in a file. It is killed once, and ends after three steps of its own."""

import os
import signal
import time
from pathlib import Path

import nightrun

saved = Path("count.txt")
first = int(saved.read_text()) + 1 if saved.exists() else 1
for step in range(first, first + 3):
    nightrun.heartbeat(step=step, loss=8 / step)
    time.sleep(0.6)  # a heartbeat is recorded at most twice a second
    saved.write_text(str(step))
    if step == 2:
        os.kill(os.getpid(), signal.SIGKILL)
'''

TASK = """import torch

import nightrun


class Line(nightrun.Task):
    def model(self):
        return torch.nn.Linear(3, 1)

    def dataset(self):
        points = torch.linspace(-1, 1, 120).view(40, 3)
        return torch.utils.data.TensorDataset(points, points.sum(1, keepdim=True))

    def optimizer(self, model):
        return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    def loss(self, model, batch):
        return torch.nn.functional.mse_loss(model(batch[0]), batch[1])
"""


def sentences(count, seed):
    draw = random.Random(seed).choice
    return [" ".join(map(draw, (WHO, DOES, WHAT))) for _ in range(count)]


def write_records(path, records):
    Path(path).write_text("".join(json.dumps(each, ensure_ascii=False) + "\n" for each in records), encoding="utf-8")


def write_data():
    Path("story.txt").write_text("\n".join(sentences(150, seed=1)), encoding="utf-8")
    Path("notes.txt").write_bytes("".join(f"“{each}” – 5 €\r\n" for each in sentences(100, seed=2)).encode("cp1252"))
    write_records("pages.jsonl", ({"text": " <tide> ".join(sentences(3, seed))} for seed in range(50)))
    write_records("chats.jsonl", map(_chat, range(60)))
    write_records("task.jsonl", ({"query": f"{who} mends", "choices": WHAT[:3], "gold": 0} for who in WHO))
    answers = ({"chosen": sentences(1, seed)[0], "rejected": WHAT[seed % 5]} for seed in range(60))
    write_records("pairs.jsonl", ({"prompt": f"{WHO[number % 4]}?", **each} for number, each in enumerate(answers)))
    Path("line.py").write_text(TASK)
    Path("template.jinja").write_text(TEMPLATE)
    Path("script.py").write_text(SCRIPT)


def _chat(number):
    """Every fifth answer is too long for a sample."""
    answer = " ".join(sentences(9 if number % 5 == 0 else 1, seed=number))
    return {"messages": [{"role": "user", "content": f"{WHO[number % 4]}?"}, {"role": "assistant", "content": answer}]}


def write_llama(folder, trained_tokenizer):
    """Its tokenizer adds a start token, and has the token `<tide>` only in tokenizer_config.json."""
    import tokenizers
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    tokenizer = tokenizers.Tokenizer.from_file(str(Path(trained_tokenizer, "tokenizer.json")))
    size, start, end = tokenizer.get_vocab_size(), tokenizer.token_to_id("<s>"), tokenizer.token_to_id("<|endoftext|>")
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", start)]
    )
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "max_position_embeddings": 64}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    tokens = {"vocab_size": size + 1, "bos_token_id": start, "eos_token_id": end, "tie_word_embeddings": True}
    LlamaForCausalLM(LlamaConfig(**shape, **heads, **tokens, initializer_range=0.2)).save_pretrained(folder)
    tokenizer.save(str(Path(folder, "tokenizer.json")))
    added = {
        id: {"content": token.content, "special": True} for id, token in tokenizer.get_added_tokens_decoder().items()
    }
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "<|endoftext|>",
        "added_tokens_decoder": added | {size: {"content": "<tide>", "special": False}},
        "chat_template": "{{ bos_token }}" + TEMPLATE,
    }
    Path(folder, "tokenizer_config.json").write_text(json.dumps(settings, indent=1))
