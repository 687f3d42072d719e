"""The ensembles behind TabularClassifier and TabularRegressor. They do not need scikit-learn."""
