"""The `model` section.

This is the one module below `models` that imports from it. A `nightrun.Config` has its preset's shape as soon as it is
made, and a key of another architecture is refused then, with its line in the file. Both need the registry of
architectures, so neither can wait until the config is settled. The import is inside functions because an
architecture's formats use this section, and it reaches only the specs, which import no torch.
"""

from collections.abc import Iterable
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, model_serializer, model_validator

from nightrun.config.section import Section, Text
from nightrun.config.units import Count, Number
from nightrun.errors import InputError

if TYPE_CHECKING:
    from nightrun.models.architecture import Architecture, Spec

_COMMON_KEYS = ("d_model", "n_layers", "n_heads")
_FAMILY_KEYS = (
    *("n_kv_heads", "head_dim", "d_ff", "rope_theta", "rope_scaling", "norm_eps", "tie_embeddings"),
    *("expansion_ratio", "clip_qkv", "qk_ln", "alibi_bias_max"),
)
SHAPE_KEYS = (*_COMMON_KEYS, *_FAMILY_KEYS)


def require_peft() -> None:
    if find_spec("peft") is None:
        raise InputError("LoRA needs peft. Install it with: pip install 'nightrun[lora]'")


def require_bitsandbytes() -> None:
    if find_spec("bitsandbytes") is None:
        raise InputError("Frozen weights in NF4 need bitsandbytes. Install it with: pip install 'nightrun[nf4]'")


class LoraConfig(Section):
    """Low-rank adapters on a frozen model."""

    rank: Count = Field(default=16, ge=1, le=4096)
    """Rank of each adapter. `lora: {}` switches LoRA on with the defaults."""
    alpha: Number | None = Field(default=None, gt=0, le=1e6)
    """An adapter's output is scaled by `alpha / rank`. Default: twice the rank."""
    dropout: Number = Field(default=0.0, ge=0, lt=1)
    """Dropout on an adapter's input."""
    targets: list[Text] | None = Field(default=None, min_length=1, max_length=4096)
    """The linear layers to adapt, by the ends of their names, such as `[q_proj, v_proj]`. Default: all but the head."""
    base: Literal["fp32", "bf16", "nf4"] = "fp32"
    """How the frozen weights are held: in 4 bytes each, in 2, or with `nf4` in 0.56 and the embedding and the head in
    2. The run's model is the rounded one wherever it is used."""

    def layers_among(self, names: Iterable[str]) -> list[str]:
        endings = tuple(f".{target}" for target in self.targets or ())
        return [name for name in names if f".{name}".endswith(endings)]


class OwnLoss(Section):
    """How the loss of a model's `forward` differs from the cross-entropy of its logits."""

    balance: Number | None = None
    """For a mixture of experts, the weight of its balancing loss: 0 if its config switches that off."""
    labels: Literal["inputs", "targets"] | None = None
    """Set if only its `forward` can compute the loss. That takes labels in line with its `inputs` or its `targets`."""
    counts_padding: bool = False
    """Whether that loss changes with the padding."""
    problem: Text | None = None
    """Why that loss cannot be trained on, if it cannot."""


class BaseConfig(Section):
    """What nightrun found at `model.from`. It writes this into the resolved config, which so names exact weights."""

    name: Text
    """`model.from` as it was given."""
    location: Text
    """The Hugging Face name, or the folder's whole path."""
    digest: str = Field(pattern=r"^[0-9a-f]{12}$")
    """Checksum of the run's copy of the model."""
    step: Count | None = None
    """For a run, the step that was taken."""
    adapter_base: Text | None = None
    """If that run's adapters are trained further, the `location` of the model that they apply to."""
    architecture: Text
    """Its `model_type` in transformers."""
    native: bool = False
    """Whether nightrun's own implementation computes it, and not transformers' class."""
    seed: Count | None = None
    """For a config.json without weights, the seed of the starting weights."""
    parameters: Count
    """The number of its parameters, without adapters."""
    adapter_parameters: Count | None = None
    """The number of parameters that LoRA adds and trains."""
    vocabulary_parameters: Count | None = None
    """Under LoRA, those of its embedding and its head."""
    trained_length: Count = 2048
    """The length that it was trained at, or its number of positions."""
    own_loss: OwnLoss | None = None
    """How the loss of its `forward` differs from the cross-entropy of its logits, if it does."""

    @model_validator(mode="before")
    @classmethod
    def _mpt_is_always_native(cls, given: Any) -> Any:
        """Stored runs may lack the key."""
        return {**given, "native": True} if isinstance(given, dict) and given.get("architecture") == "mpt" else given


class ModelConfig(Section):
    """The language model: a preset, a shape, or a model to start from."""

    source: Text | None = Field(default=None, alias="from")
    """The model to start from: a run directory, `RUN@STEP` or `RUN@best`, a Hugging Face folder, or a Hugging Face
    name. It sets the shape, the tokenizer and fine-tuning's defaults. Its weights are copied into the run. A
    config.json, or a folder with one and no weights, starts a new model of that shape with pretraining's defaults."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model of `from`, if transformers does not have its architecture."""
    lora: LoraConfig | None = None
    """Freeze the model of `from`, and train low-rank adapters on it."""
    own_loss: bool = True
    """Train on the loss that the model of `from` computes itself, such as one that balances experts. With `false`,
    train on the cross-entropy alone."""
    router_aux_loss_coef: Number | None = Field(default=None, ge=0, le=1e6)
    """The weight of a mixture of experts' balancing loss. Default: the model's own if its config has
    `output_router_logits: true`, and otherwise 0."""
    architecture: Text | None = None
    """The family of a new model, such as `llama` or `mpt`; `docs/model.md` lists them. Default: that of the preset or
    of `from`, and otherwise `mpt`."""
    preset: str | None = None
    """A named size, such as `llama-tiny`, `llama-125m`, `llama-1b`, `llama-8b` or `mpt-7b`. It sets the shape and the
    defaults of `data.seq_len` and `train.batch_size`. Keys given beside it win. Default: the architecture's
    smallest."""
    d_model: Count = Field(ge=1, le=65_536)
    """Width of the model."""
    n_layers: Count = Field(ge=1, le=1024)
    """Number of transformer blocks."""
    n_heads: Count = Field(ge=1)
    """Attention heads in each block. They must divide `d_model`."""
    vocab_size: Count | None = Field(default=None, ge=1, le=2**24)
    """Rows of the embedding. Default: the tokenizer's size, which a new model with rotary positions pads to a
    multiple of 64."""
    dropout: Number = Field(default=0.0, ge=0, lt=1)
    """Dropout on the embeddings and on each block's two outputs. With `from`, the default is that model's."""
    n_kv_heads: Count | None = Field(default=None, ge=1)
    """Not for MPT: heads of keys and values, each shared by a group of query heads. Default: the preset's, or
    `n_heads`."""
    head_dim: Count | None = Field(default=None, ge=2, le=65_536)
    """Not for MPT: width of a head, which must be even. Default: the preset's, or `d_model / n_heads`."""
    d_ff: Count | None = Field(default=None, ge=1, le=2**20)
    """Not for MPT: width of the feed-forward layer. Default: the preset's, or 8/3 of `d_model`, rounded up."""
    rope_theta: Number | None = Field(default=None, gt=1, le=1e15)
    """Not for MPT: base of the rotary frequencies. Default: the preset's, or 10,000."""
    rope_scaling: dict[str, int | float | str] | None = Field(default=None, max_length=16)
    """Not for MPT: stretches the rotary positions, with transformers' keys, such as `{rope_type: linear, factor: 2}`.
    The types are `linear`, `llama3` and `yarn`."""
    norm_eps: Number | None = Field(default=None, gt=0, le=1)
    """Not for MPT: added to the mean square in RMSNorm. Default: 1e-5."""
    tie_embeddings: bool | None = None
    """Not for MPT, whose head is always tied: use the embedding as the output head. Default: the preset's, or
    `false`."""
    expansion_ratio: Count = Field(default=4, ge=1, le=64)
    """MPT only: width of the feed-forward layer, as a multiple of `d_model`."""
    clip_qkv: Number | None = Field(default=None, gt=0)
    """MPT only: clamp queries, keys and values to this magnitude."""
    qk_ln: bool = False
    """MPT only: layer-normalise queries and keys."""
    alibi_bias_max: Number = Field(default=8.0, gt=0, le=64)
    """MPT only: ALiBi's slopes fall from head to head, down to 2 to the power of minus this."""
    attention: Literal["fused", "reference"] = "fused"
    """`reference` is the plain softmax, slow and easy to check."""
    base: BaseConfig | None = None
    """What nightrun found at `from`. It writes this into the resolved config; leave it out."""

    @model_serializer(mode="wrap")
    def _with_from(self, dump: Any) -> Any:
        foreign = self._foreign_keys()
        return {"from" if key == "source" else key: value for key, value in dump(self).items() if key not in foreign}

    @model_validator(mode="wrap")
    @classmethod
    def _shape_from_preset(cls, given: Any, validate: Any) -> Any:
        given = {} if given is None else given
        if not isinstance(given, dict):
            return validate(given)
        if given.get("from") is not None and given.get("preset") is not None:
            raise ValueError("it has both `from` and `preset`, and each sets the shape; remove one")
        if given.get("from") is None and given.get("lora") is not None:
            raise ValueError("`lora` adapts a trained model; name one with `from`, or remove `lora`")
        if given.get("from") is None and given.get("base") is not None:
            raise ValueError("`base` describes the model of `from`, and there is none; remove `base`")
        model = validate(_with_preset(given))
        model._settle_shape(given)
        model.model_fields_set.intersection_update({*given, "source"})  # another preset can replace the shape
        return model

    def _settle_shape(self, given: dict[str, Any]) -> None:
        """Checks the keys against the architecture, and fills in those that follow from the others."""
        if self.base and self.architecture is None:
            vars(self)["architecture"] = self.base.architecture
        for key in self._foreign_keys():
            # Stored runs that start from a model list MPT's keys at their defaults.
            if given.get(key) is not None and (
                self.source is None or given[key] != type(self).model_fields[key].default
            ):
                raise ValueError(_foreign_key_problem(key, self))
        if self.source is not None:
            return
        if self.d_model % self.n_heads:
            fitting = [heads for heads in range(1, min(self.d_model, 256) + 1) if self.d_model % heads == 0]
            nearest = min(fitting, key=lambda heads: abs(heads - self.n_heads))
            raise ValueError(f"n_heads ({self.n_heads}) must divide d_model ({self.d_model}); try n_heads: {nearest}")
        family = self.family
        vars(self).update(family.complete({key: getattr(self, key) for key in (*_COMMON_KEYS, *family.keys)}))
        vars(self).update({key: getattr(family.spec_type, key) for key in family.keys if getattr(self, key) is None})

    def _foreign_keys(self) -> list[str]:
        """Returns the shape keys that this model does not have, as far as its architecture is known."""
        if self.source is not None and self.base is None:
            return []
        return [key for key in _FAMILY_KEYS if self.uses_transformers or key not in self.family.keys]

    @model_validator(mode="after")
    def _balances_a_trained_model(self) -> Self:
        if self.router_aux_loss_coef and self.source is None:
            raise ValueError("`router_aux_loss_coef` is for a mixture of experts; name one with `from`, or remove it")
        if self.router_aux_loss_coef and not self.own_loss:
            raise ValueError("`router_aux_loss_coef` adds a loss that `own_loss: false` leaves out; remove one")
        return self

    def loss_to_keep(self) -> OwnLoss | None:
        """The starting model's own loss as the run trains on it, or None for the cross-entropy alone."""
        found = self.base.own_loss if self.base and self.own_loss else None
        if found and found.balance is not None and self.router_aux_loss_coef is not None:
            return OwnLoss(balance=self.router_aux_loss_coef)
        return found

    def check_own_loss(self, *, padded: bool) -> None:
        """Refuses a loss that cannot be trained on as the model means it. `padded` says if samples hold padding."""
        loss = self.loss_to_keep() or OwnLoss()
        if self.own_loss and self.router_aux_loss_coef is not None and loss.balance is None:
            raise InputError(
                f"`model.router_aux_loss_coef` is set, but {self.source} has no balancing loss that can be "
                "weighted on its own. Remove it."
            )
        counted = "it would count the padding of chat examples" if padded and loss.counts_padding else None
        if problem := loss.problem or counted:
            raise InputError(
                f"`model.from`: {self.source} computes its own loss in `forward`, and that cannot be kept: {problem}. "
                "Set `model.own_loss: false` to train on the cross-entropy alone."
            )

    @property
    def uses_transformers(self) -> bool:
        """Whether transformers computes the model, and not one of nightrun's own architectures."""
        return self.base is not None and not self.base.native

    @property
    def frozen_form(self) -> str:
        """How weights that are not trained are held."""
        return self.lora.base if self.lora else "fp32"

    @property
    def is_tuning(self) -> bool:
        """Whether the run starts from trained weights."""
        return self.source is not None and (self.base is None or self.base.seed is None)

    @property
    def family(self) -> "Architecture":
        """The model's architecture. For a class of transformers it is the default one, whose counts stand in."""
        from nightrun.models.registry import ARCHITECTURES, DEFAULT

        return DEFAULT if self.uses_transformers else ARCHITECTURES.get(self.architecture or "", DEFAULT)

    def spec(self, **others: Any) -> "Spec":
        """`others` are the spec's fields that this section lacks or has left open."""
        keys = (*_COMMON_KEYS, "vocab_size", "dropout", "attention", *self.family.keys)
        return self.family.spec_type(**{key: getattr(self, key) for key in keys} | others)

    def trained_parameters(self, vocab_size: int) -> int:
        return (self.base and self.base.adapter_parameters) or self.parameters(vocab_size)

    def parameters(self, vocab_size: int) -> int:
        if self.base:
            return self.base.parameters + (self.base.adapter_parameters or 0)
        return self.spec(vocab_size=vocab_size).parameters()


def _with_preset(given: dict[str, Any]) -> dict[str, Any]:
    """Adds the architecture and the preset's shape to the user's keys."""
    from nightrun.models.registry import ARCHITECTURES, DEFAULT, PRESETS, architecture_of_preset

    name, kind = given.get("preset"), given.get("architecture")
    if name and (not isinstance(name, str) or name not in PRESETS):
        raise ValueError(f"there is no preset {name!r}; choose one of {', '.join(PRESETS)}")
    if given.get("from") is not None:  # the shape is replaced once that model has been read
        return {key: getattr(DEFAULT.smallest_preset, key) for key in _COMMON_KEYS} | given
    if kind is not None and (not isinstance(kind, str) or kind not in ARCHITECTURES):
        raise ValueError(
            f"there is no architecture {kind!r}; choose one of {', '.join(ARCHITECTURES)}, or name the config.json of "
            "any other architecture of transformers with `from`"
        )
    family = architecture_of_preset(name) if name else ARCHITECTURES[kind or DEFAULT.name]
    if kind not in (None, family.name):
        raise ValueError(f"the preset {name} is a {family.name} model, and `architecture` is {kind}; remove one")
    preset = PRESETS[name] if name else family.smallest_preset
    shape = {key: getattr(preset, key) for key in _COMMON_KEYS}
    changed = {key for key in shape if given.get(key, shape[key]) != shape[key]}
    follows = {"d_ff": {"d_model"}, "n_kv_heads": {"n_heads"}, "head_dim": {"d_model", "n_heads"}}
    own = {key: value for key, value in preset.keys.items() if changed.isdisjoint(follows.get(key, ()))}
    if not name and not shape.keys().isdisjoint(given):  # a shape of the user's own takes the plain defaults
        own = {}
    return shape | given | {key: own[key] for key in own if given.get(key) is None} | {"architecture": family.name}


def _foreign_key_problem(key: str, model: ModelConfig) -> str:
    from nightrun.models.registry import ARCHITECTURES

    if model.source is not None:
        return f"`{key}` is set, but {model.source} of `from` has no such setting; remove it"
    owners = [name for name, family in ARCHITECTURES.items() if key in family.keys]
    return (
        f"`{key}` is a key of {' and '.join(owners)}, and this model is {model.architecture}, whose own keys are "
        f"{', '.join(model.family.keys)}; remove it, or set `architecture: {owners[0]}`"
    )
