# Preference tuning: records with `chosen` and `rejected` answers make a run DPO.
run_dir: runs/from-scratch/dpo
model: {from: runs/from-scratch/chat}
data:
  seq_len: 128
  sources: {pairs: runs/from-scratch/data/pairs.jsonl}
  validation: {held-out: runs/from-scratch/data/pairs-held-out.jsonl}
dpo:
  beta: 0.1
  sft_weight: 1    # without the usual loss on the chosen answers, so small a model forgets how to give them
train: {duration: 200 steps, batch_size: 16}
optimizer: {lr: 2e-4}
