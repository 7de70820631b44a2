"""`PreferenceTask`: the loss of DPO (Rafailov et al., 2023), with the run's starting model as the reference."""

import math
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from nightrun.engine.task import Loss
from nightrun.lm.preferences.feed import PairBatch, PairFeed
from nightrun.lm.task import LanguageModelTask, TokenSource
from nightrun.models.interface import CausalLM
from nightrun.models.layers.likelihood import Likelihoods
from nightrun.store.history import SettingsHistory
from nightrun.store.run.reference_table import ReferenceTable


class PreferenceTask(LanguageModelTask):
    """Trains the config's `model` to prefer each chosen answer to its rejected one more than it did at the start."""

    def loss(self, model: CausalLM, batch: PairBatch) -> Loss:  # type: ignore[override]
        settings = self.config.dpo
        assert settings
        found = model.log_likelihoods(batch.inputs, batch.targets, batch.documents, pad_id=self._source.pad_id)
        answers, lengths = _by_example(found, batch)
        chosen, rejected = (settings.beta * (answers - batch.reference)).view(-1, 2).unbind(1)
        margins, chosen_loss = chosen - rejected, -(answers / lengths)[::2].sum()
        total = -functional.logsigmoid(margins).sum() + settings.sft_weight * chosen_loss
        metrics = {
            "reward_accuracy": ((margins.sign() + 1) / 2).sum(),  # a tie is half right
            "reward_margin": margins.sum(),
            "reward_chosen": chosen.sum(),
            "reward_rejected": rejected.sum(),
            "chosen_loss": chosen_loss,
        }
        if found.penalty is None:
            return Loss(total, len(margins), metrics, largest_logit=found.largest_logit)
        objective = total + found.penalty * len(margins)
        return Loss(objective, len(margins), metrics, reported=total, largest_logit=found.largest_logit)

    def score_as_reference(self, model: CausalLM, batch: PairBatch) -> Tensor:
        return _by_example(model.log_likelihoods(batch.inputs, batch.targets, batch.documents), batch)[0]

    def make_feed(self, history: SettingsHistory) -> PairFeed:
        return PairFeed(self.config, self._source.corpus, history, self._source.reader, self._tables)

    def chance_loss(self) -> float:
        """The loss is the cross-entropy of a choice between two answers."""
        assert self.config.dpo
        return math.log(2) + self.config.dpo.sft_weight * math.log(self.config.model.vocab_size)

    @cached_property
    def _source(self) -> TokenSource:
        return TokenSource(self.run_context)

    @cached_property
    def _tables(self) -> dict[str, ReferenceTable]:
        return {}


def _by_example(found: Likelihoods, batch: PairBatch) -> tuple[Tensor, Tensor]:
    """Return each answer's log-probability and length. In fp32, a long answer's sum would round its margin away."""
    examples, logarithms = batch.examples.flatten()[found.places], found.logarithms.double()
    zeros = torch.zeros_like(batch.reference)
    return zeros.index_add(0, examples, logarithms), zeros.index_add(0, examples, torch.ones_like(logarithms))
