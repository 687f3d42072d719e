"""Compares each kernel with the reference, on the instruction set and threads in use."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

import fastnn
from fastnn import reference
from fastnn._ops.activation_functions import DESCRIPTIONS
from fastnn._ops.activation_table import ACTIVATIONS
from fastnn._types import FLOAT32, FLOAT64, Array, DType

if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType

    Draw = Callable[..., Array]
    Case = Callable[[ModuleType, Draw, int, int], list[Any]]

# Less than a vector, partial vectors, and enough work for several threads.
SHAPES = ((3, 2), (37, 21), (301, 531))
# In units of epsilon times a result's largest element. A wrong term gives thousands.
TOLERANCE = 64
DROPOUT: dict[str, Any] = {"drop_prob": 0.3, "seed": 7}


def main() -> int:
    """Prints a report and returns the exit status."""
    info = fastnn.info()
    print(f"fastnn {info['version']}")
    print(f"instruction set: {info['isa']} (available: {', '.join(info['available_isas'])})")
    if info["isas_left_out"]:
        print(f"left out of this build: {', '.join(info['isas_left_out'])}")
    print(f"large products: {'SciPy BLAS' if info['gemm'] == 'blas' else 'own kernels'}")
    print(f"precision='bf16': {'in effect' if info['bf16'] else 'runs in float32'}")
    print(f"threads: {info['threads']}{'' if info['openmp'] else ' (built without OpenMP)'}")
    print("\nLargest error against the float64 reference, forward and backward:")
    print(f"{'':24}{'float32':>10}{'float64':>10}")
    failed = []
    for name, case in CASES.items():
        errors = {dtype: _compute_largest_error(case, dtype) for dtype in (FLOAT32, FLOAT64)}
        matches = all(error <= TOLERANCE * np.finfo(dtype).eps for dtype, error in errors.items())
        columns = "".join(f"{error:10.1e}" for error in errors.values())
        print(f"{name:24}{columns}  {'ok' if matches else 'MISMATCH'}")
        if not matches:
            failed.append(name)
    print(f"\nMismatch in: {', '.join(failed)}" if failed else "\nAll kernels match the reference.")
    return 1 if failed else 0


def _compute_largest_error(case: Case, dtype: DType) -> float:
    errors = []
    for shape in SHAPES:
        results = case(fastnn, _make_sampler(dtype), *shape)
        expected = case(reference, _make_sampler(FLOAT64), *shape)
        for result, truth in zip(results, expected, strict=True):
            errors.append(np.max(abs(result - truth)) / (np.max(abs(truth)) or 1.0))
    return float(np.max(errors))  # unlike the built-in, this keeps a NaN


def _make_sampler(dtype: DType) -> Draw:
    """Samples multiples of 1/8, which are exact in both dtypes, so both take the same branches."""
    rng = np.random.default_rng(0)
    return lambda *shape: (rng.integers(-24, 25, shape) / 8).astype(dtype)


def _run_layer(
    library: ModuleType, draw: Draw, name: str, *inputs: Array, **options: Any
) -> list[Array]:
    y, cache = getattr(library, name)(*inputs, **options)
    gradients = getattr(library, f"{name}_backward")(draw(*y.shape), cache)
    return [y, *gradients] if isinstance(gradients, tuple) else [y, gradients]


def _run_linear(
    name: str, library: ModuleType, draw: Draw, rows: int, cols: int, **options: Any
) -> list[Array]:
    inputs = draw(rows, cols + 1), draw(cols + 1, cols), draw(cols)
    return _run_layer(library, draw, name, *inputs, **options)


def _run_activated_linear(library: ModuleType, draw: Draw, rows: int, cols: int) -> list[Array]:
    results = _run_linear("linear", library, draw, rows, cols)
    results += _run_bf16_linear(library, draw, rows, cols)
    for activation in ACTIVATIONS:
        # Small weights, because a saturated output gives an imprecise derivative.
        inputs = draw(rows, cols), draw(cols, cols) / 64, draw(cols) / 4
        results += _run_layer(library, draw, "linear", *inputs, activation=activation)
    return results


def _run_bf16_linear(library: ModuleType, draw: Draw, rows: int, cols: int) -> list[Array]:
    """bf16 holds multiples of 1/8 exactly, so it must be as accurate on them as float32."""
    precision = "bf16" if draw(1).dtype == FLOAT32 else None
    return _run_linear("linear", library, draw, rows, cols, precision=precision)


def _run_elementwise(
    name: str, library: ModuleType, draw: Draw, rows: int, cols: int, **options: Any
) -> list[Array]:
    return _run_layer(library, draw, name, draw(rows, cols), **options)


def _run_batch_norm(
    name: str, library: ModuleType, draw: Draw, rows: int, cols: int, **options: Any
) -> list[Array]:
    results = []
    for x in (draw(rows, cols), draw(rows, 3, cols)):
        gamma, beta, mean, var = draw(4, x.shape[1])
        running = {"running_mean": mean, "running_var": abs(var) + 1}
        for training in (False, True):
            results += _run_layer(
                library,
                draw,
                name,
                x,
                gamma,
                beta + 1 / 16,
                training=training,
                **running,
                **options,
            )
        results += running.values()
    return results


def _run_row_norm(
    name: str, parameter_count: int, library: ModuleType, draw: Draw, rows: int, cols: int
) -> list[Array]:
    inputs = draw(rows, cols + 1), *draw(parameter_count, cols + 1)
    return _run_layer(library, draw, name, *inputs, residual=draw(rows, cols + 1), **DROPOUT)


def _run_embedding(library: ModuleType, draw: Draw, rows: int, cols: int) -> list[Array]:
    return _run_layer(library, draw, "embedding", np.arange(rows) ** 2 % 7, draw(7, cols))


def _run_linear_cross_entropy(library: ModuleType, draw: Draw, rows: int, cols: int) -> list[Array]:
    inputs = draw(rows, 9), draw(9, cols) / 8, draw(cols), np.arange(rows) * 7 % cols
    loss, gradients = library.linear_cross_entropy(*inputs, sample_weight=abs(draw(rows)))
    return [loss, *gradients]


def _run_softmax(library: ModuleType, draw: Draw, rows: int, cols: int) -> list[Array]:
    return [library.softmax(draw(rows, cols))]


def _run_loss(
    name: str, library: ModuleType, draw: Draw, rows: int, cols: int, **variant: Any
) -> list[Any]:
    loss = partial(getattr(library, name), draw(rows, cols), np.arange(rows) * 7 % cols)
    weights = {"sample_weight": abs(draw(rows)), "class_weight": abs(draw(cols))}
    return [*loss(), *loss(reduction="none", ignore_index=1, **weights, **variant)]


def _run_pointwise_loss(
    name: str, library: ModuleType, draw: Draw, rows: int, cols: int, **variant: Any
) -> list[Any]:
    scores, targets = draw(rows, cols), abs(draw(rows, cols))
    binary = name in ("sigmoid_cross_entropy", "binary_hinge_loss")
    loss = partial(getattr(library, name), scores, targets > 1 if binary else targets)
    return [*loss(), *loss(reduction="none", sample_weight=abs(draw(rows)), **variant)]


POINTWISE_VARIANTS: dict[str, dict[str, Any]] = {
    "sigmoid_cross_entropy": {},
    "binary_hinge_loss": {"squared": True},
    "squared_error": {},
    "absolute_error": {},
    "huber_loss": {"delta": 0.5},
    "poisson_loss": {"half_deviance": True},
    "quantile_loss": {"quantile": 0.9},
}
CASES: dict[str, Case] = {
    "linear": _run_activated_linear,
    "linear_relu_dropout": partial(_run_linear, "linear_relu_dropout", **DROPOUT),
    "dropout": partial(_run_elementwise, "dropout", **DROPOUT),
    **{name: partial(_run_elementwise, name) for name in DESCRIPTIONS},
    "layer_norm": partial(_run_row_norm, "layer_norm", 2),
    "rms_norm": partial(_run_row_norm, "rms_norm", 1),
    "embedding": _run_embedding,
    "batch_norm": partial(_run_batch_norm, "batch_norm"),
    "batch_norm_relu_dropout": partial(_run_batch_norm, "batch_norm_relu_dropout", **DROPOUT),
    "softmax": _run_softmax,
    "softmax_cross_entropy": partial(_run_loss, "softmax_cross_entropy", label_smoothing=0.1),
    "linear_cross_entropy": _run_linear_cross_entropy,
    "hinge_loss": partial(_run_loss, "hinge_loss", squared=True),
    **{
        name: partial(_run_pointwise_loss, name, **variant)
        for name, variant in POINTWISE_VARIANTS.items()
    },
}
