"""The inputs on which errors are measured: typical ones, and ill-conditioned ones."""

from collections.abc import Iterator

import numpy as np

from bench.cases import Array, Case


def create_inputs(kernel: str, *shape: int) -> list[Array]:
    return Case(kernel, shape).create_inputs(np.float32)


def add_offset(inputs: list[Array], offset: float, *indices: int) -> list[Array]:
    return [array + offset if i in indices else array for i, array in enumerate(inputs)]


def boost_label_scores(inputs: list[Array], margin: float) -> list[Array]:
    scores, labels = inputs
    scores[np.arange(len(labels)), labels] += margin
    return [scores, labels]


def generate_cases() -> Iterator[tuple[str, str, list[Array]]]:
    """Yields a function's name, a description, and inputs in the order of `Case.create_inputs`."""
    for name in ("linear", "linear_relu_dropout"):
        yield name, "256x512x512", create_inputs("linear", 256, 512, 512)
    yield "linear", "64x50000x64", create_inputs("linear", 64, 50_000, 64)
    yield (
        "linear",
        "100000x32x32, mean 3",
        add_offset(create_inputs("linear", 100_000, 32, 32), 3, 0, 3),
    )

    yield "dropout", "256x512", [create_inputs("batch_norm", 256, 512)[i] for i in (0, 5)]

    for name in ("batch_norm", "batch_norm_relu_dropout"):
        yield name, "256x512", create_inputs("batch_norm", 256, 512)
    yield "batch_norm", "32x16x28x28", create_inputs("batch_norm", 32, 16, 28, 28)
    yield (
        "batch_norm",
        "256x512, mean 1e4",
        add_offset(create_inputs("batch_norm", 256, 512), 1e4, 0),
    )
    yield (
        "batch_norm",
        "500000x8, mean 3",
        add_offset(create_inputs("batch_norm", 500_000, 8), 3, 0, 5),
    )

    for name in ("softmax", "softmax_cross_entropy", "hinge_loss"):
        yield name, "4096x10", create_inputs("hinge", 4096, 10)
        yield name, "256x1000", create_inputs("hinge", 256, 1000)
        yield name, "64x50000", create_inputs("hinge", 64, 50_000)
        yield name, "256x1000, mean 1e4", add_offset(create_inputs("hinge", 256, 1000), 1e4, 0)
    for name in ("softmax", "softmax_cross_entropy"):
        yield (
            name,
            "4096x10, label margin 15",
            boost_label_scores(create_inputs("hinge", 4096, 10), 15),
        )
