import pytest
import torch
from helpers.evaluating import evaluated
from helpers.one_thread import one_thread  # noqa: F401
from helpers.task_files import write_rows

from nightrun.data.eval_tasks import read_tasks
from nightrun.data.tokenizers.loading import load_tokenizer
from nightrun.evals.suite import Request
from nightrun.models.loading.sources import Source
from nightrun.models.predictor import DecoderPredictor


@pytest.fixture
def score(tmp_path):
    """Evaluates an MPT module, or a model's folder, on these rows."""

    def run(model, rows, shots=0, tokenizer="bytes", workers=1, device="cpu", answer_tokens=None, chat=False):
        (task,) = read_tasks([str(write_rows(tmp_path / "task.jsonl", rows))])
        if isinstance(model, torch.nn.Module):
            model = Source("model", DecoderPredictor(model), load_tokenizer(str(tokenizer)))
        requests = [Request("task", task, shots, range(len(task.rows)), answer_tokens, chat)]
        return evaluated(model, requests, device, workers)

    return run
