"""Direct preference optimisation (DPO): a task, its batches of pairs, and what a config must be for it."""
