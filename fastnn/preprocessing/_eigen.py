"""Eigendecomposition of scatter matrices.

SciPy finds the eigenvectors of the tridiagonal form. src/ops/preprocessing/tridiagonal.pxi explains
why the other stages are native.
"""

from __future__ import annotations

import numpy as np

from fastnn._dispatch import kernels
from fastnn._ops.native import empty
from fastnn._types import FLOAT64, Array

EPSILON = float(np.finfo(FLOAT64).eps)
STRIP_ROWS = 8  # also BACK_TRANSFORM_VECTORS, in tridiagonal.pxi
INVERSE_ITERATION_RATIO = 4  # matrix size per eigenvector, from which inverse iteration is faster
MIN_EIGENVALUE_GAP = 1e-11  # relative to the trace; inverse iteration needs separated eigenvalues
MAX_JACOBI_SIZE = 512  # Jacobi's method is slow, and cannot be interrupted
MAX_SVD_SCALE_RATIO = 1e10  # of two features; beyond it only Jacobi's method is accurate


def compute_leading_eigenpairs(lower: Array, count: int | float) -> tuple[Array, Array]:
    """Return descending eigenvalues and row eigenvectors, by count or by fraction of the trace."""
    size, trace = len(lower), float(lower.trace())
    if size == 1 or trace == 0:
        count = count if isinstance(count, int) else 1
        return np.full(count, trace), np.eye(count, size)
    native = kernels[FLOAT64]
    side = (size // STRIP_ROWS + 1 | 1) * STRIP_ROWS  # an odd multiple avoids cache set conflicts
    matrix = _pad_matrix(lower, side, side)
    matrix /= trace
    diagonal, off_diagonal = np.empty(size), np.empty(size - 1)
    native.tridiagonalize(matrix, diagonal, off_diagonal)

    values = np.empty(count if isinstance(count, int) else size)
    native.bisect_eigenvalues(diagonal, np.append(1.0, off_diagonal**2 + 1e-200), values)
    if isinstance(count, float):
        values = values[: np.searchsorted(values.cumsum(), count) + 1]
    count = len(values)
    vectors = _compute_tridiagonal_eigenvectors(diagonal, off_diagonal, values)
    vectors = _pad_matrix(vectors, count + -count % STRIP_ROWS, side)
    native.back_transform_eigenvectors(matrix, size, vectors)
    return values * trace, vectors[:count, :size].copy()


def compute_graded_factor(lower: Array) -> Array:
    """Return F with F.T @ F = `lower`, with each column's error in proportion to its own scale."""
    from scipy.linalg import eigh

    scales = np.sqrt(lower.diagonal())
    divisors = np.where(scales > 0, scales, 1.0)
    values, vectors = eigh(lower / divisors / divisors[:, None], check_finite=False)
    values[values < 8 * EPSILON * values[-1]] = 0
    factor: Array = np.sqrt(values)[:, None] * vectors.T * scales
    return factor


def compute_graded_eigenpairs(factor: Array, count: int) -> tuple[Array, Array, float]:
    """Return the leading eigenpairs of F.T @ F by an SVD of F, and the eigenvalues' absolute error.

    The accuracy of Jacobi's SVD does not depend on the scales of the columns.
    """
    from scipy.linalg import lapack, svd

    scales = np.linalg.norm(factor, axis=0)
    if (
        len(factor) > MAX_JACOBI_SIZE
        and scales.max() < MAX_SVD_SCALE_RATIO * scales[scales > 0].min()
    ):
        order = np.argsort(
            -scales, kind="stable"
        )  # Householder reflections need large columns first
        _, singular, axes = svd(factor[:, order], full_matrices=False, check_finite=False)
        error = float(EPSILON * singular[0]) ** 2
        return singular[:count] ** 2, axes[:count, np.argsort(order)].copy(), error
    if len(factor) < factor.shape[1]:
        singular, axes, _, work, _, status = lapack.dgejsv(factor.T, joba=2, jobv=3, jobp=0)
    else:
        singular, _, axes, work, _, status = lapack.dgejsv(factor, joba=0, jobu=3, jobp=0)
    if status:
        raise ValueError(
            "PCA cannot resolve features of such different scales; Standardize x first"
        )
    error = float(EPSILON * scales[scales > 0].min()) ** 2
    return (singular[:count] * (work[0] / work[1])) ** 2, axes.T[:count].copy(), error


def complete_basis(vectors: Array, count: int) -> Array:
    """Extend orthonormal rows to `count` rows, which depend only on the span of `vectors`."""
    from scipy.linalg import qr

    extra = np.random.default_rng(0).standard_normal((count - len(vectors), vectors.shape[1]))
    for _ in range(2):  # the second pass removes the rounding error of the first
        extra -= (extra @ vectors.T) @ vectors
        extra = qr(extra.T, mode="economic", check_finite=False)[0].T
    return np.concatenate([vectors, extra])


def _pad_matrix(matrix: Array, row_count: int, column_count: int) -> Array:
    padded = empty((row_count, column_count), FLOAT64)
    height, width = matrix.shape
    padded[:height, :width] = matrix
    padded[:height, width:] = padded[height:] = 0
    return padded


def _compute_tridiagonal_eigenvectors(diagonal: Array, off_diagonal: Array, values: Array) -> Array:
    from scipy.linalg import eig_banded, lapack

    size, count = len(diagonal), len(values)
    min_gap = (values - np.append(values[1:], 0)).min()
    vectors: Array
    if count * INVERSE_ITERATION_RATIO <= size + 1 and min_gap > MIN_EIGENVALUE_GAP:
        single_block = np.ones(size, np.int32), np.full(size, size, np.int32)
        vectors, failure_count = lapack.dstein(diagonal, off_diagonal, values[::-1], *single_block)
        if not failure_count:
            return vectors.T[::-1]
    # Divide and conquer. In older SciPy, eigh_tridiagonal's drivers are less accurate or slower.
    bands = [diagonal, np.append(off_diagonal, 0.0)]
    vectors = eig_banded(bands, lower=True, check_finite=False)[1]
    return vectors.T[::-1][:count]
