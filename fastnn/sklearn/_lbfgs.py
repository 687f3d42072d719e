"""The solver "lbfgs": SciPy's L-BFGS-B, on gradients summed over bounded batches."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import numpy as np
from scipy.optimize import minimize
from threadpoolctl import ThreadpoolController

from fastnn._data.columns import CHUNK_SIZE
from fastnn._data.dataset import Dataset
from fastnn._training import Trainer
from fastnn._types import FLOAT64, Array
from fastnn.sklearn._descent import count_averaged_outputs
from fastnn.sklearn._models import EstimatorModel
from fastnn.sklearn._options import Options

MIN_BATCH_SIZE, MAX_BATCH_SIZE = 256, 4096

_BLAS_LOCK = threading.Lock()


class Objective:
    """The penalized loss and its gradient, as functions of one vector: weights, then biases."""

    def __init__(self, model: EstimatorModel, data: Dataset) -> None:
        self.model, self.data, self.order = model, data, data.create_order()
        self.names = model.get_parameter_names(".weight") + model.get_parameter_names(".bias")
        arrays = [model.parameters.arrays[name] for name in self.names]
        self.penalized_count = sum(array.size for array in arrays if array.ndim == 2)
        total_weight = sum(float(weights.sum()) for weights in data.iterate_weights())
        self.l2 = model.settings.l2 / (total_weight or data.row_count)
        width = data.row_width + sum(model.settings.hidden) + model.task.output_count
        self.trainer = Trainer(model, min(max(CHUNK_SIZE // width, MIN_BATCH_SIZE), MAX_BATCH_SIZE))
        self.best_loss = np.inf
        self.best_point = np.concatenate(arrays, axis=None, dtype=FLOAT64)

    def set_point(self, point: Array) -> None:
        def overwrite() -> None:
            start = 0
            for array in map(self.model.parameters.arrays.__getitem__, self.names):
                array.reshape(-1)[:] = point[start : (start := start + array.size)]

        self.model.parameters.write(overwrite)

    def __call__(self, point: Array) -> tuple[float, Array]:
        self.set_point(point)
        try:
            loss, gradients = self.trainer.compute_gradient(self.data, self.order)
        except FloatingPointError:
            if self.best_loss == np.inf:
                raise
            return np.inf, np.zeros_like(point)  # a step too far, which the line search rejects
        gradient = np.concatenate([gradients[name] for name in self.names], axis=None)
        weights = point[: self.penalized_count]
        gradient[: self.penalized_count] += self.l2 * weights
        squares = float(np.einsum("i,i", weights, weights))
        loss = loss / count_averaged_outputs(self.model) + self.l2 / 2 * squares
        if loss < self.best_loss:
            self.best_loss, self.best_point = loss, point.copy()
        return loss, gradient


@cache
def _find_blas_libraries() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def _limit_blas_threads() -> Iterator[None]:
    """Hold SciPy's BLAS to one thread, since its idle threads spin on the gradient's cores.

    The limit can be the whole process's, and only the thread that set it can lift it. So of fits
    that overlap, only the first sets it.
    """
    with ExitStack() as stack:
        if _BLAS_LOCK.acquire(blocking=False):
            stack.callback(_BLAS_LOCK.release)
            stack.enter_context(_find_blas_libraries().limit(limits=1))
        yield


def run_lbfgs(
    model: EstimatorModel, options: Options, data: Dataset
) -> tuple[int, float, str | None]:
    """Return the iteration count, the loss, and why it has not converged, if it has not."""
    objective = Objective(model, data)
    limits = {"maxiter": options.max_iter, "maxfun": options.max_fun, "gtol": options.tol}
    try:
        with _limit_blas_threads():
            result = minimize(objective, objective.best_point, (), "L-BFGS-B", True, options=limits)
    except KeyboardInterrupt:
        objective.set_point(objective.best_point)
        raise
    finally:
        model.clear_caches()
    objective.set_point(result.x)
    iteration_count, problem = min(result.nit, options.max_iter), None
    if options.verbose:
        print(f"Iteration {iteration_count}, loss = {result.fun:.8f}. {result.message}")
    if not result.success:
        problem = (
            f"L-BFGS has not converged in {iteration_count} iterations ({result.message}). Raise "
            "max_iter or max_fun, or scale the data."
        )
    return iteration_count, float(result.fun), problem
