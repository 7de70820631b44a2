"""Compares what llama.cpp makes of a file with what the model and its tokenizer give here."""

from pathlib import Path

import torch

from nightrun.data import Tokenizer
from nightrun.errors import NightrunError
from nightrun.export.gguf import llama_cpp
from nightrun.export.tokens import PROBE, compare_ids
from nightrun.inference.predictor import Predictor

_MOST_TOKENS = 256
_STRIDE = 4  # llama-results fails an assertion unless its tensors fill whole units of 16 bytes
# The error's root mean square, as a share of the logits' spread. llama.cpp takes GELU from a table in fp16, and rounds
# activations to the type of the weights.
_TOLERANCES = {"fp32": 0.01, "fp16": 0.02, "bf16": 0.1, "q8_0": 0.25}
_INSTALL = "Put llama.cpp's programs on PATH to check an export."


def check_gguf(
    path: Path, predictor: Predictor, tokenizer: Tokenizer, dtype: str, context: int
) -> tuple[float | None, list[str]]:
    """The largest difference between logits, if they could be compared, and notes for the user."""
    if not llama_cpp.is_installed(llama_cpp.TOKENIZE):
        return None, [f"The file was not checked, because {llama_cpp.TOKENIZE} was not found. {_INSTALL}"]
    expected = tokenizer.start_ids + tokenizer.encode(PROBE)
    compare_ids(tokenizer, expected, llama_cpp.tokenize(path, PROBE), "llama.cpp", llama_cpp.ADVICE)
    if not llama_cpp.is_installed(llama_cpp.RESULTS):
        missing = f"{llama_cpp.RESULTS}, which newer builds have, was not found"
        return None, [f"llama.cpp splits text as we do. The logits were not checked, because {missing}."]
    text = _start_of_probe(tokenizer, len(tokenizer.start_ids), min(max(context, _STRIDE), _MOST_TOKENS))
    ids, theirs = llama_cpp.logits(path, text, 2 * _MOST_TOKENS)
    with torch.no_grad():
        ours = predictor.logits(torch.tensor([ids]))[0, :, : theirs.shape[1]]
    error, spread = theirs - ours, ours - ours.mean(1, keepdim=True)
    largest = float(error.abs().max())
    # A shift of all the logits at one position changes no prediction, and rounding mostly gives that in GPT-2.
    if not (error - error.mean(1, keepdim=True)).norm() <= _TOLERANCES[dtype] * spread.norm():
        advice = llama_cpp.ADVICE if dtype == "fp32" else "Try --dtype fp32, or add --no-check."
        raise NightrunError(f"llama.cpp's logits differ from ours by {largest:.2g}, so nothing was exported. {advice}")
    same = int((theirs.argmax(1) == ours.argmax(1)).sum())
    return largest, [f"llama.cpp splits text as we do, and picks our greedy token at {same} of {len(ids)} positions."]


def _start_of_probe(tokenizer: Tokenizer, before: int, most: int) -> str:
    """As much as fits, in a multiple of `_STRIDE` tokens."""
    texts = [PROBE[:end] for end in range(len(PROBE), 0, -1)]
    counts = [before + len(ids) for ids in tokenizer.encode_batch(texts)]
    return next((text for text, n in zip(texts, counts, strict=True) if n <= most and not n % _STRIDE), PROBE[0])
