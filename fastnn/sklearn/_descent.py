"""The solvers "sgd" and "adam": the shared epoch loop, under scikit-learn's conventions."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastnn._data.dataset import Dataset
from fastnn._network.evaluation import evaluate_model
from fastnn._training import EarlyStopping, EpochLoop, Trainer
from fastnn._training.early_stopping import Checkpoint
from fastnn._training.history import Record
from fastnn._training.trainer import Conventions
from fastnn._types import Array
from fastnn.sklearn._models import EstimatorModel
from fastnn.sklearn._options import Options

CONVENTIONS = Conventions(
    scales_momentum=True,
    divides_penalty_by_weight=True,
    corrects_epsilon=True,
    averages_by_rows=True,
    measures_penalty=True,
)
MIN_ADAPTIVE_RATE = 1e-6
ADAPTIVE_DIVISOR = 5
# The mean does not minimize these losses, so R2 would prefer an epoch before their convergence.
SCORED_BY_LOSS = ("absolute_error", "huber", "quantile")
# scikit-learn divides each batch by its own weight. That underweights heavy rows by about the
# squared coefficient of variation of the batches' weights, so past this limit it is not followed.
MAX_BATCH_WEIGHT_VARIATION = 0.05


@dataclass(slots=True)
class DescentState:
    """What consecutive `partial_fit` calls share."""

    initial_rate: float
    rate: float
    weight_sums: tuple[float, float, float] = (0, 0, 0)  # of the weights' powers 0, 1 and 2


def count_averaged_outputs(model: EstimatorModel) -> int:
    """scikit-learn reports the squared error per output, but descends on the sum."""
    return model.task.output_count if model.task.loss == "squared_error" else 1


def follows_sklearn_order(model: EstimatorModel, data: Dataset) -> bool:
    """Options that scikit-learn lacks have no result to match, so they use a faster shuffle."""
    has_additions = model.has_batch_norm or model.graph.stream_count
    return not (has_additions or data.features["x"].is_out_of_core)


class Descent:
    """One call of `fit` or `partial_fit`. It keeps `attributes`, the estimator's, up to date."""

    def __init__(
        self,
        attributes: dict[str, Any],
        options: Options,
        data: Dataset,
        validation: Dataset | None,
        is_incremental: bool,
    ) -> None:
        self.attributes, self.options, self.is_incremental = attributes, options, is_incremental
        self.data, self.validation = data, validation
        self.model: EstimatorModel = attributes["_model"]
        self.averaged_output_count = count_averaged_outputs(self.model)
        old: DescentState | None = attributes.get("_descent_state")
        self.state = attributes["_descent_state"] = DescentState(options.rate, options.rate)
        if old and old.initial_rate == options.rate and options.schedule != "constant":
            self.state.rate = old.rate
        data.mean_weight = self._choose_mean_weight(old) if data.is_weighted else 0.0
        self.stopping = self._create_early_stopping()

    def run(self, random: np.random.RandomState) -> str | None:
        """Return why it has not converged, if it has not."""
        options, data, stopping = self.options, self.data, self.stopping
        if not options.has_auto_batch_size and options.batch_size > data.row_count:
            message = f"batch_size={options.batch_size} exceeds the {data.row_count} training rows"
            warnings.warn(message, stacklevel=6)
        conventions = (
            CONVENTIONS._replace(averages_by_rows=False) if data.mean_weight else CONVENTIONS
        )
        loop = EpochLoop(
            Trainer(self.model, options.batch_size, conventions),
            data,
            1 if self.is_incremental else options.max_iter,
            shuffles=options.shuffle,
            get_learning_rate=lambda: self.state.rate,
            validate=self._validate if self.validation else None,
            measure=self._measure,
            early_stopping=stopping,
            callback=self._finish_epoch,
            callback_reads_model=False,
            is_incremental=self.is_incremental,
        )
        if options.shuffle and follows_sklearn_order(self.model, data):
            order = data.create_order()

            def shuffle_order() -> Array:
                random.shuffle(order)
                return order

            loop.shuffles, loop.get_order = False, shuffle_order
        try:
            loop.run()
        except BaseException as error:
            if stopping.state.arrays is None:
                raise
            stopping.restore_best(self.model)
            if not (isinstance(error, FloatingPointError) and self.attributes["n_iter_"]):
                raise
            return self._record_divergence()
        if stopping.should_stop:
            return None
        return f"The solver has not converged in max_iter={loop.epochs} epochs."

    def _choose_mean_weight(self, old: DescentState | None) -> float:
        """Return 0 for scikit-learn's normalization, or the mean for repeat counts."""
        count, total, squares = old.weight_sums if old else (0, 0, 0)
        count += self.data.row_count
        for weights in self.data.iterate_weights():
            total += float(weights.sum())
            squares += float(np.einsum("i,i", weights, weights))
        self.state.weight_sums = count, total, squares
        if not total:
            return 0.0
        batch_size = min(self.options.batch_size, self.data.row_count)
        variation = (count * (squares / total) / total - 1) * (1 / batch_size - 1 / count)
        return total / count if variation > MAX_BATCH_WEIGHT_VARIATION else 0.0

    def _create_early_stopping(self) -> EarlyStopping:
        attributes, options = self.attributes, self.options
        attributes["n_iter_"] = 0
        attributes.setdefault("loss_curve_", [])
        if attributes.get("best_loss_") is None:
            attributes["best_loss_"] = None if options.early_stopping else math.inf
        if attributes.get("best_validation_score_") is None:
            attributes["best_validation_score_"] = -math.inf if self.validation else None
        for name in ("validation_scores_", "validation_loss_curve_"):
            if attributes.get(name) is None:
                attributes[name] = [] if self.validation else None
        validates, arrays = options.early_stopping, None
        best = -attributes["best_validation_score_"] if validates else attributes["best_loss_"]
        stalled_epochs = attributes.get("_no_improvement_count", 0)
        # A warm start begins with the best weights so far. Fits that are too short to converge are
        # parts of one longer fit, and must not undo each other.
        if validates and best < math.inf and options.max_iter > options.n_iter_no_change + 1:
            arrays = self.model.parameters.copy_state()
        return EarlyStopping(
            "validation_score" if validates else "objective",
            options.n_iter_no_change + 1,
            options.tol,
            maximizes=validates,
            keeps_best=validates,
            compares_to_best=True,
            includes_start=validates and best == math.inf and bool(attributes["loss_curve_"]),
            state=Checkpoint("", best, best, stalled_epochs, arrays),
        )

    def _measure(self, loss: float, penalty: float) -> Record:
        return {"objective": loss / self.averaged_output_count + penalty}

    def _validate(self) -> Record:
        model = self.model
        assert self.validation is not None
        with np.errstate(over="ignore", invalid="ignore"):  # on the way to divergence
            results = model.parameters.read(evaluate_model, model, self.validation)
        loss = results["loss"] / self.averaged_output_count
        score = -loss if model.task.loss in SCORED_BY_LOSS else results[model.task.score_name]
        if len(self.attributes.get("classes_", ())) == 1:
            score = 1.0
        return {"validation_loss": loss, "validation_score": score}

    def _finish_epoch(self, record: Record) -> None:
        attributes, options, stopping = self.attributes, self.options, self.stopping
        self._record_loss(record["objective"])
        attributes["t_"] += self.data.row_count
        if self.validation:
            score, loss = record["validation_score"], record["validation_loss"]
            attributes["validation_scores_"].append(score)
            attributes["validation_loss_curve_"].append(loss)
            attributes["best_validation_score_"] = max(attributes["best_validation_score_"], score)
            if options.verbose:
                print(f"Validation score: {score:f}, loss: {loss:.8f}")
        if not options.early_stopping:
            attributes["best_loss_"] = stopping.state.best_value
        if options.schedule == "invscaling":
            self.state.rate = self.state.initial_rate / (attributes["t_"] + 1) ** options.power_t
        if stopping.should_stop:
            self._handle_plateau()
        attributes["_no_improvement_count"] = stopping.state.stalled_epochs

    def _handle_plateau(self) -> None:
        options, stopping, action = self.options, self.stopping, "Stopping"
        stalled_epochs = stopping.state.stalled_epochs
        if options.schedule == "adaptive" and self.state.rate > MIN_ADAPTIVE_RATE:
            self.state.rate /= ADAPTIVE_DIVISOR
            stopping.state = stopping.state._replace(stalled_epochs=0)
            action = f"The learning rate is now {self.state.rate:g}"
        if options.verbose:
            metric = "validation score" if options.early_stopping else "training loss"
            print(
                f"The {metric} has not gained tol={options.tol:g} in {stalled_epochs} epochs. "
                f"{action}."
            )

    def _record_loss(self, loss: float) -> None:
        attributes = self.attributes
        attributes["n_iter_"] += 1
        attributes["loss_"] = loss
        attributes["loss_curve_"].append(loss)
        if self.options.verbose:
            print(f"Iteration {attributes['n_iter_']}, loss = {loss:.8f}")

    def _record_divergence(self) -> str:
        self._record_loss(math.nan)
        self.attributes["validation_loss_curve_"].append(math.nan)
        self.attributes["validation_scores_"].append(math.nan)
        self.model.reset_optimizer()
        return (
            f"Training diverged in epoch {self.attributes['n_iter_']}, and ends with the best "
            "weights before it. Lower learning_rate_init, or scale the data."
        )
