"""The affine maps that fitted steps apply, and their inverses."""

from __future__ import annotations

from math import isfinite, prod
from typing import ClassVar

import numpy as np

from fastnn._dispatch import kernels
from fastnn._ops.linear import linear
from fastnn._ops.native import empty
from fastnn._types import FLOAT64, Array, DType, Shape
from fastnn.preprocessing._samples import BLOCK_ELEMENTS, has_kernel_layout, iterate_blocks

SLAB_BYTES = 192  # SLAB_COLS elements, in src/ops/preprocessing/components.pxi
FLOAT32_RANGE = 1e25  # terms above it, or below its reciprocal, are applied in float64


def make_kernel_terms(
    dtype: DType, shape: Shape, mean: Array | float, residual: Array | float, scale: Array | float
) -> Array:
    """Return the rows (center, residual, scale) that the kernels of `dtype` read."""
    terms = np.empty((3, *shape), dtype)
    terms[0] = mean
    terms[1] = (mean - terms[0].astype(FLOAT64)) + residual
    terms[2] = scale
    return terms.reshape(3, -1)


class Map:
    """Immutable, except for caches that any thread may fill."""

    keeps_shape: ClassVar[bool]
    output_count: int

    def __init__(self, shape: Shape, arrays: dict[str, Array]) -> None:
        self.shape = shape
        self.arrays = arrays
        self.mean, self.residual = arrays.get("mean", 0.0), arrays.get("mean_residue", 0.0)
        self.scale = arrays.get("scale", 1.0)
        self._operands: dict[DType, tuple[Array, ...]] = {}
        scale = np.asarray(self.scale)
        magnitude = max(np.abs(self.mean).max(), scale.max())
        self._fits_float32 = bool(magnitude < FLOAT32_RANGE and scale.min() > 1 / FLOAT32_RANGE)

    def __reduce__(self) -> tuple[type[Map], tuple[Shape, dict[str, Array]]]:
        return type(self), (self.shape, self.arrays)

    def apply(self, x: Array, y: Array, inverse: bool = False) -> bool:
        """Fill the C-ordered `y`. Return False if `x` may have a value that is not finite."""
        dtype = y.dtype if self._fits_float32 else FLOAT64
        run = self._apply_inverse if inverse else self._apply_forward
        if dtype is y.dtype and has_kernel_layout(x, dtype) and 0 < x.size <= BLOCK_ELEMENTS:
            return run(x, y)
        is_finite = True
        for rows, block in iterate_blocks(x, dtype):
            if dtype == y.dtype:
                is_finite &= run(block, y[rows])
            else:
                is_finite &= run(block, result := empty(y[rows].shape, dtype))
                y[rows] = result
        return is_finite

    def _get_operands(self, dtype: DType) -> tuple[Array, ...]:
        operands = self._operands.get(dtype)
        if operands is None:
            operands = self._operands[dtype] = self._make_operands(dtype)
        return operands

    def _make_operands(self, dtype: DType) -> tuple[Array, ...]:
        raise NotImplementedError

    def _apply_forward(self, x: Array, y: Array) -> bool:
        raise NotImplementedError

    def _apply_inverse(self, x: Array, y: Array) -> bool:
        raise NotImplementedError


class Rescaling(Map):
    """(x - mean) / scale."""

    keeps_shape = True

    def __init__(self, shape: Shape, arrays: dict[str, Array]) -> None:
        super().__init__(shape, arrays)
        self.output_count = prod(shape)

    def _make_operands(self, dtype: DType) -> tuple[Array, ...]:
        return (make_kernel_terms(dtype, self.shape, self.mean, self.residual, self.scale),)

    def _apply_forward(self, x: Array, y: Array) -> bool:
        return kernels[y.dtype].rescale(x, self._get_operands(y.dtype)[0], y)

    def _apply_inverse(self, x: Array, y: Array) -> bool:
        return kernels[y.dtype].rescale(x, self._get_operands(y.dtype)[0], y, True)


class Projection(Map):
    """(x - mean) @ components.T / scale."""

    keeps_shape = False

    def __init__(self, shape: Shape, arrays: dict[str, Array]) -> None:
        super().__init__(shape, arrays)
        self.output_count = len(arrays["components"])
        self._inverses: dict[DType, Array] = {}

    def _make_operands(self, dtype: DType) -> tuple[Array, ...]:
        components, scale = self.arrays["components"], self.arrays["scale"]
        width = SLAB_BYTES // dtype.itemsize
        slabs = empty((-(-self.output_count // width), prod(self.shape), width), dtype)
        for index, slab in enumerate(slabs):
            outputs = slice(index * width, (index + 1) * width)
            count = len(scale[outputs])
            slab[:, :count] = components[outputs].T / scale[outputs]
            slab[:, count:] = 0
        return make_kernel_terms(dtype, self.shape, self.mean, self.residual, 1.0), slabs

    def _apply_forward(self, x: Array, y: Array) -> bool:
        terms, slabs = self._get_operands(y.dtype)
        kernels[y.dtype].project(x, terms, slabs, y)
        # The product is dense, so NaN or inf in a row of x reaches each of its outputs.
        return isfinite(y.item(0)) if len(y) == 1 else bool(np.isfinite(y[:, 0]).all())

    def _apply_inverse(self, x: Array, y: Array) -> bool:
        if y.dtype not in self._inverses:
            axes = self.arrays["components"] * self.arrays["scale"][:, None]
            self._inverses[y.dtype] = axes.astype(y.dtype)
        mean = self._get_operands(y.dtype)[0][0]
        linear(x, self._inverses[y.dtype], mean, out=y.reshape(len(y), -1))
        return False
