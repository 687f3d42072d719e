"""Times fastnn.preprocessing beside scikit-learn: `python -m bench.preprocessing`."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bench.harness import Variants, run_benchmark

FITTED_ROWS = 2000  # for the cases that time `transform` alone


class Case(NamedTuple):
    step: str
    method: str
    rows: int
    features: int
    source: str = "array"  # or "uint8", or "frame"

    @property
    def components(self) -> int:
        rows = FITTED_ROWS if self.method == "transform" else self.rows
        return min(144, self.features // 4, rows // 4)

    def __str__(self) -> str:
        return f"{self.step}.{self.method} {self.rows}x{self.features} {self.source}"


SHAPES = [(200, 20), (1797, 64), (500_000, 13), (400, 10_000), (60_000, 784)]
CASES = [
    *(Case(step, "fit_transform", *shape) for step in ("Standardize", "PCA") for shape in SHAPES),
    *(Case(step, "fit_transform", 60_000, 784) for step in ("Center", "MaxAbs")),
    *(
        case
        for step in ("Standardize", "PCA")
        for case in (
            Case(step, "fit_transform", 60_000, 784, "uint8"),
            Case(step, "fit_transform", 60_000, 784, "frame"),
            Case(step, "fit_transform", 50_000, 3072),
            Case(step, "transform", 1, 784),
            Case(step, "transform", 60_000, 784),
        )
    ),
]


def create_samples(rows: int, case: Case, dtype: str) -> Any:
    """Like pixels: adjacent features are correlated, so the spectrum decays."""
    distinct = np.random.default_rng(0).standard_normal((min(rows, 5000), case.features))
    distinct = distinct.cumsum(axis=1)
    distinct = (distinct - distinct.min()) / np.ptp(distinct)
    distinct = (distinct * 255).astype("u1") if case.source == "uint8" else distinct.astype(dtype)
    x = np.resize(distinct, (rows, case.features))
    if case.source != "frame":
        return x
    from pandas import DataFrame

    return DataFrame(np.asfortranarray(x))


def create_variants(steps: list[Any], case: Case, dtype: str) -> Variants:
    if case.method == "transform":
        steps = [steps[0].fit(create_samples(FITTED_ROWS, case, dtype))]
    x = create_samples(case.rows, case, dtype)
    return [partial(getattr(step, case.method), x) for step in steps]


def with_fastnn(case: Case, dtype: str) -> Variants:
    from fastnn import preprocessing

    arguments = [case.components] if case.step == "PCA" else []
    return create_variants([getattr(preprocessing, case.step)(*arguments)], case, dtype)


def with_sklearn(case: Case, dtype: str) -> Variants:
    from sklearn.decomposition import PCA
    from sklearn.preprocessing import MaxAbsScaler, StandardScaler

    # The other solvers are slower at these shapes, up to many times.
    solvers = ["full", "randomized"] if case.features > case.rows > 1 else ["covariance_eigh"]
    steps = {
        "Center": [StandardScaler(with_std=False)],
        "Standardize": [StandardScaler()],
        "MaxAbs": [MaxAbsScaler()],
        "PCA": [PCA(case.components, svd_solver=solver) for solver in solvers],
    }
    return create_variants(steps[case.step], case, dtype)


if __name__ == "__main__":
    implementations = {"fastnn": with_fastnn, "scikit-learn": with_sklearn}
    run_benchmark("Preprocessing", CASES, implementations, ["scikit-learn", "scipy"])
