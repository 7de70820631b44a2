"""The output head and the cross-entropy in one pass, so that the logits of all tokens never exist at once."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from nightrun.kernels.products import product
from nightrun.models.layers.fused_loss import CHUNK_ROWS, FusedHeadCrossEntropy
from nightrun.models.layers.products import takes_fp32

IGNORED = -100
"""A target that adds nothing to the loss."""

CPU_CHUNK_ROWS = 512  # each chunk reads the whole head, which fewer rows would not repay


class LossSum(NamedTuple):
    """A loss as sums, so that microbatches with unequal numbers of targets add up to the step's true mean."""

    total: Tensor
    """The sum of the targets' cross-entropies, in nats."""
    targets: Tensor
    """How many targets were not ignored."""
    objective: Tensor
    """What training minimises: `total`, with the z-loss and a model's own terms if there are any."""
    largest_logit: Tensor
    is_mean: bool = False
    """Whether `objective` is a mean over the targets. Its gradients are then scaled after the backward pass."""


def head_cross_entropy(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    z_loss: float = 0.0,
    *,
    sparse_targets: bool = False,
    compiles: bool = False,
) -> LossSum:
    """Returns the summed cross-entropy of `hidden @ head.T`, for `hidden` [tokens, width] and `targets` [tokens].

    Rows whose target is ignored need no logits. Finding them makes the host wait for a GPU, so there it is done only
    with `sparse_targets`. In a run that `compiles`, training on CUDA takes a Triton kernel, which has other bits.
    """
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
    differentiate = torch.is_grad_enabled() and (hidden.requires_grad or head.requires_grad)
    counted = targets != IGNORED
    count = counted.sum()
    if (sparse_targets or hidden.is_cpu) and 0 < len(rows := counted.nonzero()[:, 0]) < len(targets):
        hidden, targets = hidden.index_select(0, rows), targets.index_select(0, rows)
    by_kernels = (hidden.is_cpu and dtype == torch.bfloat16) or takes_fp32(hidden, head)
    with torch.autocast(device, enabled=False):
        if compiles and differentiate and hidden.is_cuda:
            objective, total, largest = FusedHeadCrossEntropy.apply(hidden, head, targets.long(), dtype, z_loss)
        else:
            objective, total, largest = _HeadCrossEntropy.apply(
                hidden, head, targets.long(), dtype, differentiate, z_loss, by_kernels
            )
    return LossSum(total if z_loss else objective, count, objective, largest)


class _HeadCrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradients while its logits are at hand. The backward pass only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        targets: Tensor,
        dtype: torch.dtype,
        differentiate: bool,
        z_loss: float,
        by_kernels: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        precise = torch.promote_types(dtype, torch.float32)
        ignored = (targets == IGNORED)[:, None]
        columns = targets[:, None].masked_fill(ignored, 0)
        # A row of zeros adds nothing to the head's gradient, which spares masking the much wider logits.
        inputs, weight = hidden.masked_fill(ignored, 0).to(dtype), head.to(dtype)
        log_likelihoods, best, log_best = hidden.new_empty((3, *columns.shape), dtype=precise)
        if differentiate:
            hidden_grad, head_grad = (
                torch.empty_like(inputs),
                torch.zeros_like(head) if ctx.needs_input_grad[1] else None,
            )
        chunk = CHUNK_ROWS if hidden.is_cuda else CPU_CHUNK_ROWS
        # One buffer serves every chunk: on CPU, touching fresh memory costs more than the softmax does.
        buffer = inputs.new_empty(min(chunk, len(inputs)), len(weight), dtype=precise if by_kernels else dtype)

        def multiply(left: Tensor, right: Tensor, out: Tensor) -> Tensor:
            return product(left, right, out) if by_kernels else torch.mm(left, right, out=out)

        for start in range(0, len(inputs), chunk):
            rows = slice(start, start + chunk)
            logits = multiply(inputs[rows], weight.T, out=buffer[: len(inputs) - start]).to(precise)
            below_best = logits.gather(1, columns[rows]) - torch.amax(logits, 1, keepdim=True, out=best[rows])
            probabilities = torch.softmax(logits, 1, out=logits)
            # The target's probability may underflow, and the largest cannot, so the logarithm is taken of that.
            torch.amax(probabilities, 1, keepdim=True, out=log_best[rows]).log_()
            picked = torch.add(below_best, log_best[rows], out=log_likelihoods[rows])
            if differentiate:
                target_grad = picked.expm1()
                if z_loss:
                    pull = 2 * z_loss * (best[rows] - log_best[rows])
                    probabilities.mul_(1 + pull)
                    target_grad += pull * picked.exp()
                logit_grad = probabilities.scatter_(1, columns[rows], target_grad).to(dtype)
                multiply(logit_grad, weight, out=hidden_grad[rows])
                if head_grad is None:  # frozen, as under LoRA
                    continue
                if by_kernels:
                    product(logit_grad.T, inputs[rows], head_grad, add=True)
                elif head_grad.dtype == dtype:
                    head_grad.addmm_(logit_grad.T, inputs[rows])
                else:
                    head_grad += logit_grad.T @ inputs[rows]
        if differentiate:
            ctx.save_for_backward(hidden_grad.masked_fill_(ignored, 0).to(hidden.dtype), head_grad)
        total, largest = log_likelihoods.neg_().masked_fill_(ignored, 0).sum(), best.max()
        penalty = z_loss * (best - log_best).square_().masked_fill_(ignored, 0).sum() if z_loss else 0.0
        ctx.mark_non_differentiable(total, largest)
        return total + penalty, total, largest

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, total_grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, head_grad = ctx.saved_tensors
        return hidden_grad * total_grad, None if head_grad is None else head_grad * total_grad, *[None] * 5
