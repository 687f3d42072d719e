"""Trains on a CSV file, plots the learning curves, and serves the saved model.

Without arguments it uses scikit-learn's bundled wine table. It writes curves.png and
table.safetensors to the current directory.
"""

import argparse

import pandas as pd
from matplotlib.figure import Figure
from sklearn.datasets import load_wine
from sklearn.model_selection import train_test_split

import fastnn
from fastnn.sklearn import TabularClassifier, TabularRegressor


def plot_learning_curves(histories: list[dict[str, list[float]]], path: str) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for panel, name in zip(panels, ("loss", "validation_loss"), strict=True):
        for history in histories:
            panel.plot(history["epoch"], history[name], linewidth=1)
        panel.set(title=f"{name} of each network", xlabel="epoch")
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", help="a CSV file with a header")
    parser.add_argument("target", nargs="?", default="target", help="the column to predict")
    options = parser.parse_args()
    frame = pd.read_csv(options.file) if options.file else load_wine(as_frame=True).frame
    if options.target not in frame:
        parser.error(f"the target {options.target!r} is not among the columns {list(frame)}")
    x = frame.dropna(subset=options.target)
    y = x.pop(options.target)
    x_train, x_test, y_train, y_test = train_test_split(x, y, random_state=0)

    is_regression = pd.api.types.is_numeric_dtype(y) and (y.nunique() > 20 or (y % 1 != 0).any())
    model = (TabularRegressor if is_regression else TabularClassifier)(random_state=0)
    model.fit(x_train, y_train)
    print("Columns:", model.column_types_)
    print(f"Test {'R2' if is_regression else 'accuracy'}: {model.score(x_test, y_test):.3f}")
    plot_learning_curves(model.history_, "curves.png")
    fastnn.compile_model(model).save("table.safetensors")

    # A server needs only these lines, and neither pandas nor scikit-learn.
    served = fastnn.CompiledModel.load("table.safetensors")
    row = x_test.iloc[:1].to_dict("records")[0]
    print(f"Prediction for the first test row: {served.predict(row)[0]} (actual: {y_test.iloc[0]})")


if __name__ == "__main__":
    main()
