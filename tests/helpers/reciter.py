"""A stand-in for a model, which knows some texts by heart."""

import numpy as np
import torch
from helpers.saved_models import random_model

from nightrun.data.tokenizers.loading import load_tokenizer
from nightrun.models.predictor import DecoderPredictor

BYTES = load_tokenizer("bytes")


class Reciter(DecoderPredictor):
    """Goes on with each of its texts that begins as the text so far does, with equal chance, and ends where it ends."""

    def __init__(self, texts, tokenizer=BYTES):
        super().__init__(random_model())
        self.window, self.end, self.following = None, tokenizer.end_id, {}
        for text in texts:
            place = self.following
            for token in [*tokenizer.encode(text), self.end]:
                place = place.setdefault(token, {})
        self.vocab_size = tokenizer.vocab_size

    def branches(self, trunk):
        return _Recital(self, trunk)


class _Recital:
    def __init__(self, model, trunk):
        self.model, self.places = model, {-1: model.following}
        for token in trunk:
            self.places[-1] = self.places[-1].get(token, {})

    def logits(self, tree, first, wanted):
        for node in range(first, len(tree)):
            self.places[node] = self.places[tree.parents[node]].get(tree.tokens[node], {})
        logits = np.zeros((len(wanted), self.model.vocab_size), np.float32)
        for row, node in zip(logits, wanted, strict=True):
            row[[*self.places[node]] or [self.model.end]] = 100
        return torch.from_numpy(logits)
