"""scikit-learn's own checks of an estimator, with no expected failures."""

import pytest
from sklearn.utils import estimator_checks
from sklearn_data import ignore_convergence

from fastnn.sklearn import MLPClassifier, MLPRegressor

pytestmark = ignore_convergence
SMALL = {"hidden_layer_sizes": 20, "max_iter": 60, "learning_rate_init": 0.02}


@estimator_checks.parametrize_with_checks([MLPClassifier(**SMALL), MLPRegressor(**SMALL)])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("kind", [MLPClassifier, MLPRegressor])
def test_column_names(kind):
    estimator_checks.check_dataframe_column_names_consistency(kind.__name__, kind(**SMALL))
