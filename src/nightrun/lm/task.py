"""`LanguageModelTask`: pretraining and fine-tuning, written against the same interface as any user's task."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from nightrun.config import LanguageModelConfig
from nightrun.data.corpus import Corpus
from nightrun.data.shards.reader import ShardReader
from nightrun.engine.task import Loss, RunContext, Task, overrides
from nightrun.engine.tasks.model_factory import ModelFactory
from nightrun.errors import TaskError
from nightrun.lm.defaults import usual_learning_rate
from nightrun.lm.evaluation_suite import LiveSuite
from nightrun.lm.feed import TokenBatch, TokenFeed
from nightrun.lm.model_factory import ChangedModelFactory, ConfiguredModelFactory
from nightrun.lm.sizes import flops_per_token
from nightrun.models.build import builder_for
from nightrun.models.interface import CausalLM
from nightrun.models.layers.loss import IGNORED
from nightrun.store.history import SettingsHistory


class TokenSource:
    """The corpus that `train` prepared, and the reader of its shards. A task keeps them from group to group."""

    def __init__(self, context: RunContext) -> None:
        self.corpus = Corpus.model_validate(context.prepared["corpus"])
        self.pad_id = next(iter(self.corpus.sources.values())).end_id
        self.reader = ShardReader(context.config.data)
        if context.wait_for_storage and (report := context.report_damaged_file):
            self.reader.background.wait = context.wait_for_storage
            self.reader.background.report = lambda damage: report(*damage)


class LanguageModelTask(Task):
    """Trains the config's `model` to predict the next token of its `data`.

    A subclass may change `model` or `loss`, and add `optimizer` or `after_step`. It keeps the mix and the evaluations.
    """

    uses_configured_data = True

    @classmethod
    def for_run(cls, context: RunContext) -> Self:
        task = super().for_run(context)
        for method in ("dataset", "validation", "collate"):
            if overrides(task, method):
                raise TaskError(
                    f"A LanguageModelTask reads the config's `data`, so its `{method}` would never be called. Remove "
                    "it, or subclass `nightrun.Task`."
                )
        return task

    @cached_property
    def config(self) -> LanguageModelConfig:
        """The run's config, with every default settled."""
        return self.__config

    def model(self) -> nn.Module:
        """Return the config's model with its starting weights."""
        config = self.__config
        builder = builder_for(config)
        model = builder.unset(torch.device("cpu"))
        for name, weight in model.named_parameters():
            weight.detach().copy_(builder.starting_weight(config.seed, name, weight.shape))
        return model

    def loss(self, model: Any, batch: TokenBatch) -> Loss:
        """Return the summed cross-entropy and the count of targets. In training, the total has any z-loss too."""
        if not isinstance(model, CausalLM):
            return self.__loss_of_logits(model, batch)
        settings, options = self.run_context.settings, {}
        if model.training and settings:
            options = {"z_loss": settings.z_loss, "embedding_grad_scale": settings.embedding_grad_scale}
            options["pad_id"] = self.__source.pad_id
            options["sparse_targets"] = any(source.is_chat for source in self.__source.corpus.sources.values())
        sums = model.loss(*batch, **options)  # type: ignore[arg-type]
        # A subclass adds its terms to a sum, while a model's own mean is best scaled after the backward pass.
        is_mean = sums.is_mean and not overrides(self, "loss", LanguageModelTask)
        total = sums.objective * sums.targets if sums.is_mean and not is_mean else sums.objective
        reported = None if total is sums.total else sums.total
        return Loss(total, sums.targets, reported=reported, largest_logit=sums.largest_logit, is_mean=is_mean)

    def __loss_of_logits(self, model: nn.Module, batch: TokenBatch) -> Loss:
        optimizer = self.__config.optimizer
        if batch.documents is not None or optimizer.z_loss or optimizer.embedding_grad_scale != 1:
            raise TaskError(
                "The task's model is given only token ids, so `data.mask_documents`, `data.pack`, `optimizer.z_loss` "
                "and `optimizer.embedding_grad_scale` would have no effect. Switch them off, or write `loss`."
            )
        output = model(batch.inputs)
        logits: Tensor = getattr(output, "logits", output).flatten(0, 1).float()
        total = functional.cross_entropy(logits, batch.targets.flatten(), ignore_index=IGNORED, reduction="sum")
        return Loss(total, (batch.targets != IGNORED).sum(), largest_logit=logits.detach().max())

    def blocks(self, model: Any) -> Sequence[nn.Module]:
        return [block for module in model.modules() if isinstance(module, CausalLM) for block in module.blocks()]

    def make_feed(self, history: SettingsHistory) -> TokenFeed:
        return TokenFeed(self.__config, self.__source.corpus, history, self.__source.reader)

    def make_model_factory(self) -> ModelFactory:
        if overrides(self, "model", LanguageModelTask):
            return ChangedModelFactory(self)
        return ConfiguredModelFactory(self.__config)

    def make_evaluation_suite(self) -> LiveSuite | None:
        config = self.__config
        return LiveSuite(config) if config.eval.tasks or config.eval.prompts else None

    def flops_per_sample(self) -> float | None:
        config = self.__config
        return None if overrides(self, "model", LanguageModelTask) else flops_per_token(config) * config.sample_length

    def usual_learning_rate(self) -> float | None:
        config = self.__config
        return (
            usual_learning_rate(config.model, name, dpo=bool(config.dpo)) if (name := config.optimizer.name) else None
        )

    def chance_loss(self) -> float | None:
        is_own = overrides(self, "loss", LanguageModelTask)
        return None if is_own else math.log(self.__config.model.vocab_size)

    @property
    def __config(self) -> LanguageModelConfig:
        """A subclass may use the name `config` for something of its own."""
        config = self.run_context.config
        assert isinstance(config, LanguageModelConfig)
        return config

    @cached_property
    def __source(self) -> TokenSource:
        return TokenSource(self.run_context)
