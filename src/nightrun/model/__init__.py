"""The MPT model. Importing it starts no thread and leaves CUDA alone, so a fork server can preload it."""

from nightrun.model.cache import KVCache
from nightrun.model.loss import IGNORED, LossSum
from nightrun.model.mpt import MPT
from nightrun.model.spec import ModelSpec
from nightrun.model.tree import TreeMask

__all__ = ["IGNORED", "MPT", "KVCache", "LossSum", "ModelSpec", "TreeMask"]
