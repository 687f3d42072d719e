"""Test error and training time of the tabular estimators, CatBoost and LightGBM, with defaults.

    python -m bench.tables [--tuning] [--tables REGEX] [--libraries NAME...] [--cache DIRECTORY]

The error is log loss or RMSE. Each library runs in its own process. With --cache, results of the
libraries that are not listed are read from earlier runs.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import pandas as pd
from sklearn.metrics import log_loss, root_mean_squared_error

from bench.table_cases import HELD_OUT_TABLES, TUNING_TABLES, Table

LIBRARIES = ("fastnn", "catboost", "lightgbm")


def create_model(library: str, table: Table, frames: list[pd.DataFrame]) -> Any:
    """Return a default estimator, and convert the text columns of `frames` as it requires."""
    text_columns = list(frames[0].select_dtypes(exclude=["number", "bool"]))
    if library == "fastnn":
        from fastnn.sklearn import TabularClassifier, TabularRegressor

        return (TabularClassifier if table.is_classification else TabularRegressor)(random_state=0)
    for name in text_columns:
        categories = pd.concat(frame[name] for frame in frames).dropna().unique()
        for frame in frames:
            if library == "catboost":
                frame[name] = frame[name].fillna("missing").astype(str)
            else:
                frame[name] = pd.Categorical(frame[name], categories)
    if library == "catboost":
        from catboost import CatBoostClassifier, CatBoostRegressor

        model_type = CatBoostClassifier if table.is_classification else CatBoostRegressor
        return model_type(cat_features=text_columns, silent=True, allow_writing_files=False)
    from lightgbm import LGBMClassifier, LGBMRegressor

    return (LGBMClassifier if table.is_classification else LGBMRegressor)(verbose=-1)


def compute_error(model: Any, table: Table, x: pd.DataFrame, y: Any) -> float:
    if table.is_classification:
        return float(log_loss(y, model.predict_proba(x), labels=model.classes_))
    return float(root_mean_squared_error(y, model.predict(x)))


def measure_table(library: str, table: Table) -> dict[str, float]:
    x_train, x_test, y_train, y_test = table.load_split()
    model = create_model(library, table, [x_train, x_test])
    start = time.perf_counter()
    model.fit(x_train, y_train)
    seconds = time.perf_counter() - start
    return {"error": compute_error(model, table, x_test, y_test), "seconds": seconds}


def print_report(tables: list[Table], results: dict[str, dict[str, dict[str, float]]]) -> None:
    """Print each library's error and time, and their ratios to CatBoost's."""
    libraries = [name for name in LIBRARIES if all(t.name in results[name] for t in tables)]
    print("| Table |" + "".join(f" {name} error | seconds |" for name in libraries))
    print("|---|" + "--:|--:|" * len(libraries))
    for table in tables:
        cells = (results[name][table.name] for name in libraries)
        print(
            f"| {table.name} |"
            + "".join(" {error:.4g} | {seconds:.2f} |".format(**c) for c in cells)
        )
    for name in libraries if "catboost" in libraries else ():
        for quantity in ("error", "seconds") if name != "catboost" else ():
            ratios = [
                results[name][table.name][quantity] / results["catboost"][table.name][quantity]
                for table in tables
            ]
            mean = geometric_mean(ratios)
            print(
                f"{name} / catboost, {quantity}: geometric mean {mean:.3f}, worst {max(ratios):.3f}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tuning", action="store_true", help="the tables that chose the defaults")
    parser.add_argument("--tables", default="", metavar="REGEX")
    parser.add_argument("--libraries", nargs="*", choices=LIBRARIES, default=LIBRARIES)
    parser.add_argument("--cache", type=Path, metavar="DIRECTORY")
    options = parser.parse_args()
    tables = TUNING_TABLES if options.tuning else HELD_OUT_TABLES
    tables = [table for table in tables if re.search(options.tables, table.name)]
    results = {}
    for library in LIBRARIES:
        path = options.cache and options.cache / f"{library}.json"
        results[library] = json.loads(path.read_text()) if path and path.exists() else {}
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            for table in tables if library in options.libraries else ():
                results[library][table.name] = pool.submit(measure_table, library, table).result()
                if path:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_text(json.dumps(results[library]))
    print_report(tables, results)


if __name__ == "__main__":
    main()
