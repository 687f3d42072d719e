"""Converts a graph's output to scores, predictions and probabilities."""

from __future__ import annotations

import numpy as np

from fastnn._inference.definition import OutputHead
from fastnn._ops.activations import logistic, softplus
from fastnn._ops.losses import softmax
from fastnn._types import Array


def has_probabilities(head: OutputHead) -> bool:
    return head.tree is not None or (head.task != "regression" and head.link is not None)


def compute_scores(head: OutputHead, output: Array) -> Array:
    """A tree's scores are the classes' log probabilities."""
    if head.tree is not None:
        return head.tree.probabilities(output, log=True)
    return output if head.output_shape is None else output.reshape(head.output_shape)


def split_outputs(head: OutputHead, values: Array) -> list[Array]:
    """Return a view of each output's classes, along the last axis."""
    return np.split(values, np.cumsum(list(map(len, head.output_classes[:-1]))), axis=-1)


def compute_predictions(head: OutputHead, output: Array) -> Array:
    if head.task == "multioutput":
        pairs = zip(head.output_classes, split_outputs(head, output), strict=True)
        columns = [classes[scores.argmax(axis=1)] for classes, scores in pairs]
        is_mixed = len({column.dtype.kind for column in columns}) > 1
        return np.stack(columns, axis=1, dtype=object if is_mixed else None)
    if head.task in ("regression", "multilabel"):
        if head.task == "multilabel":
            values = (output > (0.5 if head.link == "identity" else 0)).astype(np.int64)
            values = values if head.classes is None else head.classes[values]
        elif head.link == "logistic":
            values = logistic(output)[0]
        else:
            values = np.exp(output) if head.link == "exp" else output
        if head.prediction_shape is not None:
            return values.reshape(len(values), *head.prediction_shape)
        return values[:, 0] if head.flat else values
    if head.tree is not None:
        indices = head.tree.top_k(output)[0][:, 0]
    elif head.task == "binary":
        indices = (output[:, 0] > 0).astype(np.int64)
    else:
        indices = output.argmax(axis=1)
    # A binary classifier that was fitted on one class has only that one.
    return indices if head.classes is None else head.classes.take(indices, mode="clip")


def compute_probabilities(head: OutputHead, output: Array) -> Array:
    """May overwrite `output`. For a multioutput task, pass the result to `split_outputs`."""
    if head.task == "multioutput":  # each output's logistic values, normalized
        log_logistics = -softplus(-output, need_grad=False)[0]
        return np.hstack([softmax(part) for part in split_outputs(head, log_logistics)])
    if head.tree is not None:
        return head.tree.probabilities(output)
    if head.link == "identity":
        return output
    if head.task == "multiclass":
        return softmax(output, out=output)
    if head.task == "binary":
        output = np.concatenate([-output, output], axis=1)  # 1 - p would round a small rest to 0
    return logistic(output, out=output)[0]
