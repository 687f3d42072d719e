"""The softmax of masked attention scores."""

from fastnn._graph.operators.losses import Softmax


class MaskedSoftmax(Softmax):
    """Softmax along the last axis, but a row that is minus infinity throughout gives 0, not NaN."""

    name = "masked_softmax"
