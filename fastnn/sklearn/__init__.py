"""scikit-learn estimators on fastnn's training loop. Needs the `sklearn` extra."""

from fastnn.sklearn._classifier import MLPClassifier
from fastnn.sklearn._regressor import MLPRegressor
from fastnn.sklearn._tabular import TabularClassifier, TabularRegressor

__all__ = ["MLPClassifier", "MLPRegressor", "TabularClassifier", "TabularRegressor"]
