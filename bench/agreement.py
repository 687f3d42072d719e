"""Checks that every variant that may be timed computes what `fastnn.reference` does."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bench.cases import DECAY, DROP_PROB, EPS, KEEP_SCALE, Array, Case
from bench.libraries import create_variants

SMALL_SHAPES = {"linear": [(65, 19, 67)], "batch_norm": [(33, 19), (5, 3, 4, 7)]}


def compute_expected(kernel: str, inputs: list[Array], first_output: Array) -> Sequence[Any]:
    # Imported after the timing, so that fastnn's OpenMP runtime cannot affect a peer's.
    from fastnn import reference

    if kernel == "linear":
        # Each library draws its own mask, so only its rate can be compared.
        x, w, b, dy = inputs
        z, cache = reference.linear(x, w, b)
        kept = first_output != 0
        assert abs(kept[z > 0].mean() - (1 - DROP_PROB)) < 0.05
        y = np.maximum(z, 0) * kept * KEEP_SCALE
        return y, *reference.linear_backward(dy * kept * KEEP_SCALE, cache)
    if kernel == "batch_norm":
        x, gamma, beta, mean, var, dy = inputs
        y, cache = reference.batch_norm(
            x, gamma, beta, running_mean=mean, running_var=var, decay=DECAY, eps=EPS
        )
        return y, *reference.batch_norm_backward(dy, cache), mean, var
    loss = reference.hinge_loss if kernel == "hinge" else reference.softmax_cross_entropy
    return loss(*inputs)


def to_numpy(value: Any) -> Array:
    return np.asarray(value.detach() if hasattr(value, "detach") else value)


def verify_outputs(library: str, cases: Sequence[Case], dtype: str) -> None:
    for kernel in {case.kernel for case in cases}:
        verify_kernel(library, kernel, dtype)


def verify_kernel(library: str, kernel: str, dtype: str) -> None:
    tolerance = 200 * np.finfo(dtype).eps
    for shape in SMALL_SHAPES.get(kernel, [(33, 19)]):
        case = Case(kernel, shape)
        for index in range(len(create_variants(library, kernel, case.create_inputs(dtype)))):
            # Fresh inputs for each variant, because running statistics change in place.
            variant = create_variants(library, kernel, case.create_inputs(dtype))[index]
            outputs = [to_numpy(value) for value in variant()]
            expected_outputs = compute_expected(kernel, case.create_inputs(dtype), outputs[0])
            for actual, expected in zip(outputs, expected_outputs, strict=True):
                assert actual.ndim == 0 or actual.dtype == dtype, variant.__name__
                bound = tolerance * np.abs(expected).max()
                np.testing.assert_allclose(
                    actual, expected, rtol=0, atol=bound, err_msg=variant.__name__
                )
