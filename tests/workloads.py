"""Every kernel on seeded inputs, for tests that expect bitwise identical results."""

import numpy as np

import fastnn

DROP = {"drop_prob": 0.3, "seed": 7}
ACTIVATIONS = [
    (getattr(fastnn, name), getattr(fastnn, f"{name}_backward"))
    for name in ("relu", "tanh", "logistic", "gelu", "leaky_relu", "mish")
]


class Arrays:
    """Makes a workload's arrays. Given `relocate`, all pass through it, and outputs use `out=`."""

    def __init__(self, dtype=np.float32, relocate=None):
        self.dtype = dtype
        self.allocates = relocate is None
        self.relocate = relocate or np.asarray
        self.rng = np.random.default_rng(0)

    def random(self, *shape, order="C", low=-0.5):
        return self.relocate(np.asarray(self.rng.random(shape, self.dtype) + low, order=order))

    def out(self, *shape):
        return None if self.allocates else self.relocate(np.full(shape, np.nan, self.dtype))

    def outs(self, *likes):
        return tuple(self.out(*like.shape) for like in likes)


def run_linear(arrays, rows, n_in, n_out, orders="CC"):
    x, w = arrays.random(rows, n_in, order=orders[0]), arrays.random(n_in, n_out, order=orders[1])
    b, dy = arrays.random(n_out), arrays.random(rows, n_out)
    for forward, backward, options in (
        (fastnn.linear, fastnn.linear_backward, {}),
        (fastnn.linear_relu_dropout, fastnn.linear_relu_dropout_backward, DROP),
        (fastnn.linear, fastnn.linear_backward, {"activation": "silu", "residual": dy, **DROP}),
    ):
        y, cache = forward(x, w, b, out=arrays.out(rows, n_out), **options)
        yield y
        yield from backward(dy, cache, out=arrays.outs(x, w, b))


def run_activations(arrays, *shape):
    for forward, backward in ACTIVATIONS:
        y, cache = forward(arrays.random(*shape), out=arrays.out(*shape))
        yield y
        yield backward(arrays.random(*shape), cache, out=arrays.out(*shape))


def run_dropout(arrays, *shape):
    y, cache = fastnn.dropout(arrays.random(*shape), out=arrays.out(*shape), **DROP)
    yield y
    yield fastnn.dropout_backward(arrays.random(*shape), cache, out=arrays.out(*shape))
    yield from run_activations(arrays, *shape)


def run_batch_norm(arrays, *shape):
    x, dy = arrays.random(*shape), arrays.random(*shape)
    gamma, beta, mean, var = (arrays.random(shape[1], low=0.5) for _ in range(4))
    for forward, backward, options in (
        (fastnn.batch_norm, fastnn.batch_norm_backward, {}),
        (fastnn.batch_norm_relu_dropout, fastnn.batch_norm_relu_dropout_backward, DROP),
    ):
        for training in (True, False):
            state = {"running_mean": mean, "running_var": var, "training": training}
            y, cache = forward(x, gamma, beta, out=arrays.out(*shape), **state, **options)
            yield y
            yield from backward(dy, cache, out=arrays.outs(x, gamma, beta))
    yield from (mean, var)


def run_layer_norms(arrays, rows, width):
    x, dy = arrays.random(rows, width), arrays.random(rows, width)
    gamma, beta = arrays.random(width), arrays.random(width)
    for forward, backward, parameters, options in (
        (fastnn.layer_norm, fastnn.layer_norm_backward, (gamma, beta), {}),
        (fastnn.layer_norm, fastnn.layer_norm_backward, (gamma, beta), {"residual": dy, **DROP}),
        (fastnn.rms_norm, fastnn.rms_norm_backward, (gamma,), {"activation": "gelu"}),
    ):
        y, cache = forward(x, *parameters, out=arrays.out(rows, width), **options)
        yield y
        yield from backward(dy, cache, out=arrays.outs(x, *parameters))


def run_embedding(arrays, index_count, width):
    table, dy = arrays.random(13, width), arrays.random(index_count, width)
    indices = arrays.relocate(arrays.rng.integers(13, size=index_count))
    y, cache = fastnn.embedding(indices, table, out=arrays.out(index_count, width))
    yield y
    yield fastnn.embedding_backward(dy, cache, out=arrays.out(13, width))
    yield fastnn.embedding_backward(dy, cache, sparse=True).rows


def run_linear_cross_entropy(arrays, rows, classes):
    inputs = arrays.random(rows, 9), arrays.random(9, classes), arrays.random(classes)
    labels = arrays.relocate(arrays.rng.integers(classes, size=rows))
    loss, gradients = fastnn.linear_cross_entropy(*inputs, labels, out=arrays.outs(*inputs))
    yield from (loss, *gradients)


def run_losses(arrays, rows, classes):
    scores = arrays.random(rows, classes)
    labels = arrays.relocate(arrays.rng.integers(classes, size=rows))
    probs = fastnn.softmax(arrays.random(rows, classes), out=arrays.out(rows, classes))
    yield probs
    weights = {
        "sample_weight": arrays.relocate(arrays.rng.random(rows)),
        "class_weight": arrays.random(classes, low=0.5),
    }
    for loss, targets, options in (
        (fastnn.softmax_cross_entropy, labels, {}),
        (fastnn.softmax_cross_entropy, labels, {"label_smoothing": 0.1, **weights}),
        (fastnn.softmax_cross_entropy, labels, {"reduction": "none", "ignore_index": 0}),
        (fastnn.softmax_cross_entropy, probs, weights),
        (fastnn.hinge_loss, labels, {}),
        (fastnn.hinge_loss, labels, {"squared": True, "reduction": "none", **weights}),
    ):
        yield from loss(scores, targets, out=arrays.out(rows, classes), **options)
    yield from run_pointwise_losses(arrays, rows, classes)


def run_pointwise_losses(arrays, rows, cols):
    scores, soft = arrays.random(rows, cols), arrays.random(rows, cols, low=0)
    hard = [arrays.relocate((soft > 0.5).astype(dtype)) for dtype in ("?", "i1", "u1", "i4", "i8")]
    weighted = {"sample_weight": arrays.random(rows, low=0), "reduction": "none"}
    for loss, targets in (
        (fastnn.sigmoid_cross_entropy, hard[0]),
        (fastnn.binary_hinge_loss, hard[1]),
        (fastnn.squared_error, soft),
        (fastnn.absolute_error, hard[2]),
        (fastnn.huber_loss, hard[3]),
        (fastnn.poisson_loss, hard[4]),
        (fastnn.quantile_loss, soft),
    ):
        for options in ({}, weighted):
            yield from loss(scores, targets, out=arrays.out(rows, cols), **options)


def run_all_kernels(arrays, rows=200, columns=150):
    """The default size is enough for each kernel to use threads and pooled outputs."""
    yield from run_linear(arrays, rows, columns, columns)
    for workload in (
        run_dropout,
        run_batch_norm,
        run_layer_norms,
        run_embedding,
        run_linear_cross_entropy,
        run_losses,
    ):
        yield from workload(arrays, rows, columns)


def serialize_results(results):
    return [np.asarray(result).tobytes() for result in results]


def find_mismatches(results, expected_bytes):
    """The positions of the results that differ, which reads better in a failure than bytes do."""
    pairs = zip(serialize_results(results), expected_bytes, strict=True)
    return [position for position, (got, expected) in enumerate(pairs) if got != expected]
