"""The options that scikit-learn's MLP lacks."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_expit, log_softmax
from sklearn.metrics import hinge_loss, log_loss, mean_pinball_loss, mean_squared_error
from sklearn.utils.class_weight import compute_class_weight
from sklearn_data import (
    TARGETS,
    WEIGHTS,
    X,
    flatten_weights,
    get_first_call_options,
    ignore_convergence,
    make_estimator,
)

import fastnn

pytestmark = ignore_convergence
LABELS, VALUES = TARGETS["multiclass"], TARGETS["regression"]


def fit_without_steps(task, **options):
    """Fitted with steps too small to move a weight, so `loss_` is the loss of its predictions."""
    options = {"learning_rate_init": 1e-200, "alpha": 0, "max_iter": 1} | options
    return make_estimator(task, **options).fit(X, TARGETS[task])


def compute_scores(estimator):
    return estimator.to_network().scores(X)


@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel", "regression"])
@pytest.mark.parametrize(
    "options",
    [{"dropout": 0.1}, {"dropout": [0.1, 0], "batch_norm": True}, {"batch_norm": "after"}],
    ids=str,
)
def test_dropout_and_batch_norm_learn_repeatably(task, options):
    y, common = TARGETS[task], {"max_iter": 40, "hidden_layer_sizes": (30, 20)}
    first, second = (make_estimator(task, **common, **options).fit(X, y) for _ in range(2))
    assert first.loss_curve_ == second.loss_curve_
    assert first.loss_curve_ != make_estimator(task, **common).fit(X, y).loss_curve_
    assert first.score(X, y) > 0.8
    assert_allclose(compute_scores(first), [first.to_network().scores(row[None])[0] for row in X])


def test_dropout_masks_differ_between_calls():
    estimator = fit_without_steps("regression", dropout=0.5, shuffle=False, warm_start=True)
    estimator.fit(X, VALUES).fit(X, VALUES).partial_fit(X, VALUES).partial_fit(X, VALUES)
    assert len(set(estimator.loss_curve_)) == 5


@pytest.mark.parametrize("task", ["binary", "multiclass"])
@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
@pytest.mark.parametrize("balanced", [True, False])
def test_class_weight_multiplies_sample_weight(task, solver, balanced):
    y = TARGETS[task]
    given = "balanced" if balanced else {y[0]: 4.0}
    classes, codes = np.unique(y, return_inverse=True)
    factors = compute_class_weight(given, classes=classes, y=y, sample_weight=WEIGHTS)
    weights = WEIGHTS * factors[codes]
    by_class, by_row = (
        make_estimator(task, class_weight=given, solver=solver),
        make_estimator(task, solver=solver),
    )
    by_class.fit(X, y, WEIGHTS), by_row.fit(X, y, weights)
    if solver == "adam":
        by_class.partial_fit(X, y, WEIGHTS), by_row.partial_fit(X, y, weights)
    assert_allclose(flatten_weights(by_class), flatten_weights(by_row), atol=1e-9)


def test_balanced_without_sample_weights_uses_the_class_counts():
    y = TARGETS["binary"]
    weights = np.where(y == "yes", 65 / np.sum(y == "yes"), 65 / np.sum(y == "no"))
    balanced = make_estimator("binary", class_weight="balanced").fit(X, y)
    assert_allclose(balanced.loss_curve_, make_estimator("binary").fit(X, y, weights).loss_curve_)


def test_class_weight_may_name_a_class_that_a_fold_lacks_but_no_misspelt_one():
    y = TARGETS["binary"]
    make_estimator("binary", class_weight={"yes": 2, "no": 1, "maybe": 3}).fit(X, y)
    with pytest.raises(ValueError, match="yse"):
        make_estimator("binary", class_weight={"yse": 2, "no": 1}).fit(X, y)


def test_label_smoothing():
    estimator = fit_without_steps("multiclass", label_smoothing=0.3)
    targets = 0.7 * (LABELS[:, None] == estimator.classes_) + 0.1
    assert_allclose(
        estimator.loss_, -(targets * log_softmax(compute_scores(estimator), 1)).sum(1).mean()
    )
    estimator = fit_without_steps("binary", label_smoothing=0.3)
    yes, score = 0.7 * (TARGETS["binary"] == "yes") + 0.15, compute_scores(estimator)[:, 0]
    assert_allclose(
        estimator.loss_, -np.mean(yes * log_expit(score) + (1 - yes) * log_expit(-score))
    )


def test_l1_is_scaled_like_alpha():
    plain, penalized = (fit_without_steps("regression", batch_size=130, l1=l1) for l1 in (0, 2.0))
    size = sum(abs(weight).sum() for weight in plain.coefs_)
    assert_allclose(penalized.loss_ - plain.loss_, 2 * size / 130)


def test_max_norm():
    estimator = make_estimator("multiclass", max_norm=0.4).fit(X, LABELS)
    assert_allclose([np.linalg.norm(w, axis=0).max() for w in estimator.coefs_], 0.4)


@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel"])
@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_hinges(task, loss, solver):
    y = TARGETS[task]
    estimator = make_estimator(task, loss=loss, solver=solver, max_iter=60)
    for _ in range(2):
        assert hasattr(estimator, "decision_function")
        assert not (hasattr(estimator, "predict_proba") or hasattr(estimator, "predict_log_proba"))
        estimator.fit(X, y)
    assert estimator.score(X, y) > 0.8
    assert estimator.decision_function(X).shape == ((130,) if task == "binary" else (130, 3))


def test_values_of_the_added_losses():
    estimator = fit_without_steps("binary", loss="hinge")
    assert_allclose(estimator.loss_, hinge_loss(TARGETS["binary"], estimator.decision_function(X)))
    predictions = fit_without_steps("regression").predict(X)
    errors = abs(predictions - VALUES)
    for options, expected in [
        ({"loss": "absolute_error"}, errors.mean()),
        ({"loss": "quantile", "quantile": 0.8}, mean_pinball_loss(VALUES, predictions, alpha=0.8)),
        (
            {"loss": "huber", "delta": 0.4},
            np.where(errors < 0.4, errors**2 / 2, 0.4 * (errors - 0.2)).mean(),
        ),
    ]:
        assert_allclose(fit_without_steps("regression", **options).loss_, expected)


@pytest.mark.parametrize("task", ["binary", "multiclass", "multioutput"])
@pytest.mark.parametrize("early_stopping", [False, True])
def test_validation_set(task, early_stopping):
    y, weights = TARGETS[task], WEIGHTS[90:]
    options = {"max_iter": 60, "n_iter_no_change": 3, "learning_rate_init": 0.05}
    estimator = make_estimator(task, early_stopping=early_stopping, **options)
    estimator.fit(X[:90], y[:90], X_val=X[90:], y_val=y[90:], sample_weight_val=weights)
    assert estimator.t_ == 90 * estimator.n_iter_
    assert len(estimator.validation_loss_curve_) == len(estimator.loss_curve_)
    kept = np.argmax(estimator.validation_scores_) if early_stopping else -1
    assert_allclose(estimator.validation_scores_[kept], estimator.score(X[90:], y[90:], weights))
    if task == "multioutput":
        loss = mean_squared_error(y[90:], estimator.predict(X[90:]), sample_weight=weights) / 2
    else:
        loss = log_loss(y[90:], estimator.predict_proba(X[90:]), sample_weight=weights)
    assert_allclose(estimator.validation_loss_curve_[kept], loss)
    if not early_stopping:
        assert (
            estimator.loss_curve_ == make_estimator(task, **options).fit(X[:90], y[:90]).loss_curve_
        )


@pytest.mark.parametrize("own_set", [False, True])
def test_class_weight_counts_in_early_stopping(own_set):
    y = TARGETS["binary"]
    weights = np.where(y == "yes", 9.0, 1.0)
    given = {"X_val": X[:50], "y_val": y[:50]} if own_set else {}
    options = {"early_stopping": True, "validation_fraction": 0.4}
    by_class = make_estimator("binary", class_weight={"yes": 9}, **options).fit(X, y, **given)
    if own_set:
        given["sample_weight_val"] = weights[:50]
    by_row = make_estimator("binary", **options).fit(X, y, weights, **given)
    assert_allclose(by_class.validation_scores_, by_row.validation_scores_)
    assert_allclose(by_class.validation_loss_curve_, by_row.validation_loss_curve_)


def test_early_stopping_does_not_bias_a_quantile_toward_the_mean():
    rng = np.random.default_rng(0)
    x, y = rng.random((3000, 2)), rng.standard_normal(3000)
    options = {"early_stopping": True, "learning_rate_init": 0.01, "max_iter": 100}
    estimator = make_estimator("regression", loss="quantile", quantile=0.9, **options)
    estimator.fit(x, y, X_val=x, y_val=y)
    assert 0.87 < np.mean(y < estimator.predict(x)) < 0.93
    assert estimator.best_validation_score_ == -min(estimator.validation_loss_curve_)


@pytest.mark.parametrize("task", ["multiclass", "regression"])
def test_bf16_matches_float32_within_rounding_error(task):
    rounded = make_estimator(task, precision="bf16").fit(X, TARGETS[task])
    plain = make_estimator(task).fit(X.astype(np.float32), TARGETS[task])
    assert rounded.coefs_[0].dtype == np.float32
    assert rounded.to_network().settings["precision"] == "bf16"
    assert_allclose(rounded.loss_curve_, plain.loss_curve_, rtol=0.02)


def test_a_refused_partial_fit_keeps_the_old_settings_and_moments():
    estimator = make_estimator("regression", solver="sgd").fit(X, VALUES)
    untouched = copy.deepcopy(estimator)
    estimator.set_params(activation="identity", momentum=0)
    with pytest.raises(ValueError, match="NaN"):
        estimator.partial_fit(X * np.nan, VALUES)
    assert_array_equal(estimator.predict(X), untouched.predict(X))
    estimator.set_params(**untouched.get_params())
    assert estimator.partial_fit(X, VALUES).loss_ == untouched.partial_fit(X, VALUES).loss_


def test_assigning_weights_to_a_copy_leaves_the_original_unchanged():
    estimator = make_estimator("regression").fit(X, VALUES)
    expected = estimator.predict(X)
    copy.copy(estimator).coefs_ = [0 * weight for weight in estimator.coefs_]
    assert_array_equal(estimator.predict(X), expected)


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"precision": "fp16"}, {}, "precision must be"),
        ({"solver": "lbfgs", "precision": "bf16"}, {}, "precision needs solver"),
        ({"solver": "lbfgs", "dropout": 0.1}, {}, "dropout needs solver"),
        ({"solver": "lbfgs", "dropout": [0, 0.1]}, {}, "dropout needs solver"),
        ({"solver": "lbfgs", "batch_norm": "after"}, {}, "batch_norm needs solver"),
        ({"solver": "lbfgs", "l1": 0.1}, {}, "l1 needs solver"),
        ({"solver": "lbfgs", "max_norm": 1}, {}, "max_norm needs solver"),
        ({"solver": "lbfgs"}, {"X_val": X, "y_val": LABELS}, "X_val .* needs solver"),
        ({"loss": "hinge", "label_smoothing": 0.1}, {}, "label_smoothing needs"),
        ({"batch_norm": True, "batch_size": 1}, {}, "two rows"),
        ({"dropout": [0.1]}, {}, "dropout needs one value, or 2"),
        ({"class_weight": "equal"}, {}, "class_weight"),
        ({"class_weight": "balanced"}, {"y": TARGETS["multilabel"]}, "one label per row"),
        ({}, {"X_val": X}, "both X_val and y_val"),
        ({}, {"X_val": X[:, :3], "y_val": LABELS}, "validation set: X has 3 features"),
        ({}, {"X_val": X * np.nan, "y_val": LABELS}, "X_val must be finite"),
        ({}, {"X_val": X, "y_val": LABELS + 1}, r"y_val\[0\]"),
        ({}, {"X_val": X, "y_val": LABELS[:5]}, "validation set: .* 130 rows"),
    ],
)
def test_invalid_combinations_are_refused(options, arguments, message):
    with pytest.raises(ValueError, match=message):
        make_estimator("multiclass", **options).fit(**{"X": X, "y": LABELS} | arguments)


@pytest.mark.parametrize("task", TARGETS)
def test_to_network_saves_an_independent_copy(task, tmp_path):
    estimator = make_estimator(task, batch_norm=True).partial_fit(
        X, TARGETS[task], **get_first_call_options(task)
    )
    expected, network = estimator.predict(X), estimator.to_network()
    network.save(tmp_path / "model")
    assert_array_equal(fastnn.Network.load(tmp_path / "model").predict(X), expected)
    assert len(network.fit(X, TARGETS[task], epochs=1).history["loss"]) == 2
    assert_array_equal(estimator.predict(X), expected)


def test_to_network_refuses_a_single_class():
    with pytest.raises(ValueError, match="two classes"):
        make_estimator("binary").fit(X, np.ones(130)).to_network()
