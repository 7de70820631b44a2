"""A worker's state for a job with `model.from`, in this process."""

from pathlib import Path

import torch

from nightrun.engine.state import TrainState
from nightrun.engine.task import RunContext
from nightrun.lm.task import LanguageModelTask
from nightrun.models.layers.loss import IGNORED
from nightrun.store.checkpoints.folders import folder_name
from nightrun.store.checkpoints.tensors import write_checkpoint

IDS, TARGETS = torch.randint(257, (2, 2, 16), generator=torch.Generator().manual_seed(0))
TARGETS[:, :5] = IGNORED


def started(job, seed=0):
    state = TrainState(LanguageModelTask.for_run(RunContext(job.config)), torch.device("cpu"))
    state.initialize(seed)
    return state


def gradients(state, documents=None, seed=0):
    torch.manual_seed(seed)
    found = []
    state.backward(state.model.loss(IDS, TARGETS, documents).objective, lambda each, _: found.extend(each))
    return found


def logits_of(state):
    return state.model.eval().predictor().logits(IDS).detach()


def moved_and_saved(job, state):
    for weight in state.weights.values():
        weight.data += 0.05 * torch.randn_like(weight)
    (folder := Path(job.config.run_dir, "checkpoints", folder_name(0))).mkdir()
    write_checkpoint(folder, state.tensors(), state.values())
    return folder
