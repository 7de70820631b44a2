# Chat tuning: the loss is on the assistant's answers.
run_dir: runs/from-scratch/chat
model: {from: runs/from-scratch/base}
data:
  seq_len: 128
  long_examples: cut    # the longest conversations are meant to overflow, so the warning about them is expected
  sources:
    chats: {path: runs/from-scratch/data/chats.jsonl, weight: 0.8}
    facts: {path: runs/from-scratch/data/facts.jsonl, weight: 0.1}    # so that it forgets less
    prose: {path: runs/from-scratch/data/prose.jsonl, weight: 0.1}
train: {duration: 1000 steps, batch_size: 16}
optimizer: {name: muon, lr: 3e-3}    # so small a model takes far more than the default for fine-tuning
