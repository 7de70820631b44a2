# Preference tuning: records with `chosen` and `rejected` answers make a run DPO.
run_dir: runs/from-scratch/dpo
model: {from: runs/from-scratch/chat}
data:
  sources: {pairs: runs/from-scratch/data/pairs.jsonl}
  validation: {held-out: runs/from-scratch/data/pairs-held-out.jsonl}
dpo: {beta: 0.1}
train: {duration: 100 steps, batch_size: 16}
optimizer: {lr: 5e-5}
