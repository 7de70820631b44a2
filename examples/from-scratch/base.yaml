# Pretraining: a Llama of 1.1M parameters, from random weights.
run_dir: runs/from-scratch/base
model: {preset: llama-tiny}
data:
  tokenizer: runs/from-scratch/tokenizer
  # This stage does not use the template. It is saved with the model, and the later stages inherit it.
  chat_template: >-
    {% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>{% endfor -%}
    {% if add_generation_prompt %}<|assistant|>{% endif %}
  sources:
    prose: {path: runs/from-scratch/data/prose.jsonl, weight: 0.25}
    facts: {path: runs/from-scratch/data/facts.jsonl, weight: 0.25}
    sums: {path: runs/from-scratch/data/sums.jsonl, weight: 0.5}
train: {duration: 3300 steps}
checkpoint: {keep: 1, keep_every: 1100 steps}    # to compare afterwards
