"""Validation and reduction, which all losses share."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from fastnn._ops.loss_validation import (
    check_values,
    prepare_gradient,
    prepare_loss_inputs,
    prepare_loss_options,
)
from fastnn._types import Array, LossResult
from fastnn.reference._common import multiply_nonzero, write_output


class LossInputs:
    """A loss's checked arguments, as float64 matrices. Labels become one-hot `targets`."""

    def __init__(
        self,
        kind: str,
        given_scores: Any,
        given_targets: Any,
        sample_weight: Any,
        class_weight: Any,
        ignore_index: int | None,
        reduction: str,
        need_grad: bool,
        out: Array | None,
    ) -> None:
        scores, labels, targets = prepare_loss_inputs(kind, given_scores, given_targets)
        self.grad = prepare_gradient(
            kind, scores, need_grad, out, given_scores, given_targets, sample_weight, class_weight
        )
        row_weights, class_weights, ignored = prepare_loss_options(
            scores, sample_weight, class_weight, ignore_index, reduction
        )
        check_values(kind, scores, labels, targets, row_weights, class_weights, ignored)
        rows, cols = len(scores), prod(scores.shape[1:])
        self.out, self.reduction, self.dtype, self.shape = (
            out,
            reduction,
            scores.dtype,
            scores.shape,
        )
        self.scores = scores.astype(float).reshape(rows, cols)
        self.class_weight = np.ones(cols) if class_weights is None else class_weights.astype(float)
        self.sample_weight = np.ones(rows) if row_weights is None else row_weights.astype(float)
        if labels is None:
            assert targets is not None
            self.targets = targets.astype(float).reshape(rows, cols)
        else:
            self.targets = (labels[:, None] == np.arange(cols)).astype(float)
            self.sample_weight = self.sample_weight * (labels != ignored)
        target_weights = 1 if class_weights is None else self.targets @ self.class_weight
        self.total_weight = float((self.sample_weight * target_weights).sum())

    def reduce_rows(self, losses: Array, grad: Array, has_class_weight: Array | bool) -> LossResult:
        """A row without weight gives zeros, whatever its scores."""
        weights = self.sample_weight * has_class_weight
        if self.reduction == "mean":
            weights = weights / self.total_weight if self.total_weight else 0 * weights
        losses, grad = multiply_nonzero(weights, losses), multiply_nonzero(weights[:, None], grad)
        loss = losses.astype(self.dtype) if self.reduction == "none" else float(losses.sum())
        return loss, None if self.grad is None else write_output(
            self.out, self.grad, grad.reshape(self.shape)
        )

    def reduce_terms(self, terms: Array, grad: Array) -> LossResult:
        return self.reduce_rows(terms.sum(axis=1), grad, True)
