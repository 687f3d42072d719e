"""The workloads in eager PyTorch: through autograd, and by hand where that can be faster."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import grad
from torch.nn import functional

from bench.cases import DECAY, DROP_PROB, EPS, KEEP_SCALE, Array
from bench.libraries import DROP_THRESHOLD, KernelVariant

aten = torch.ops.aten


def to_tensors(*arrays: Array) -> list[torch.Tensor]:
    # Copies, so that they have PyTorch's own alignment.
    return [torch.tensor(array) for array in arrays]


def create_leaves(*tensors: torch.Tensor) -> list[torch.Tensor]:
    return [tensor.detach().requires_grad_() for tensor in tensors]


def linear(*inputs: Array) -> list[KernelVariant]:
    x, w, b, dy = to_tensors(*inputs)
    leaves = create_leaves(x, w, b)

    def autograd() -> Sequence[Any]:
        x, w, b = leaves
        y = functional.dropout(torch.addmm(b, x, w).relu_(), DROP_PROB)
        return y, *grad(y, leaves, dy)

    def manual() -> Sequence[Any]:
        y = torch.addmm(b, x, w).relu_()
        words = torch.empty(-(-y.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        bits = words.view(torch.int16)[: y.numel()].view_as(y)
        y.mul_(bits >= DROP_THRESHOLD - 2**15).mul_(KEEP_SCALE)
        dz = aten.threshold_backward.default(dy, y, 0).mul_(KEEP_SCALE)
        return y, dz @ w.T, x.T @ dz, dz.sum(0)

    return [autograd, manual]


def batch_norm(*inputs: Array) -> list[KernelVariant]:
    x, gamma, beta, mean, var, dy = to_tensors(*inputs)
    leaves = create_leaves(x, gamma, beta)

    def autograd() -> Sequence[Any]:
        x, gamma, beta = leaves
        y = functional.batch_norm(x, mean, var, gamma, beta, True, 1 - DECAY, EPS)
        return y, *grad(y, leaves, dy), mean, var

    def manual() -> Sequence[Any]:
        y, *saved = torch.native_batch_norm(x, gamma, beta, mean, var, True, 1 - DECAY, EPS)
        gradients = aten.native_batch_norm_backward.default(
            dy, x, gamma, mean, var, *saved, True, EPS, [True] * 3
        )
        return y, *gradients, mean, var

    return [autograd, manual]


def cross_entropy(*inputs: Array) -> list[KernelVariant]:
    scores, labels = to_tensors(*inputs)
    (leaves,) = create_leaves(scores)
    column, minus_one = labels[:, None], scores.new_full((len(labels), 1), -1)

    def autograd() -> Sequence[Any]:
        loss = functional.cross_entropy(leaves, labels)
        return loss, *grad(loss, leaves)

    def manual() -> Sequence[Any]:
        log_probs = scores.log_softmax(1)
        loss = functional.nll_loss(log_probs, labels)
        return loss, log_probs.exp_().scatter_add_(1, column, minus_one).mul_(1 / len(labels))

    return [autograd, manual]


def hinge(*inputs: Array) -> list[KernelVariant]:
    scores, labels = to_tensors(*inputs)
    (leaves,) = create_leaves(scores)
    column, (rows, classes) = labels[:, None], scores.shape

    def autograd() -> Sequence[Any]:
        loss = functional.multi_margin_loss(leaves, labels) * classes  # it divides by classes
        return loss, *grad(loss, leaves)

    def manual() -> Sequence[Any]:
        margins = (scores - scores.gather(1, column).sub_(1)).relu_().scatter_(1, column, 0)
        loss = margins.sum() / rows
        slopes = margins.sign_().mul_(1 / rows)
        return loss, slopes.scatter_(1, column, slopes.sum(1, keepdim=True).neg_())

    return [autograd, manual]
