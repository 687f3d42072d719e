"""The pytest session that times one implementation, inside its own process."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from statistics import median

import pytest
from pytest_benchmark.fixture import BenchmarkFixture

from bench.harness.results import Measurement
from bench.harness.timing import Implementation, measure_durations, wait_until_idle

MIN_ROUND_SECONDS = 1e-4  # far above the timer's resolution
MIN_ROUND_COUNT = 2
WARMUP_FRACTION = 0.25  # of the time per case, for each variant


@dataclass(eq=False)
class Session:
    """A pytest plugin that supplies the cases and collects their measurements."""

    implementation: Implementation
    cases: Mapping[str, object]
    dtype: str
    seconds: float
    measurements: dict[str, Measurement] = field(default_factory=dict)

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        metafunc.parametrize(
            ("session", "case_name"), [pytest.param(self, name, id=name) for name in self.cases]
        )

    def run_cases(self) -> int:
        """Returns pytest's exit status."""
        disabled = ("cacheprovider", "faulthandler", "logging", "warnings")
        arguments = [
            *(__file__, "-q", "--tb=short", "--capture=no", "--assert=plain"),
            *("--disable-plugin-autoload", "-p", "pytest_benchmark.plugin"),
            *(f"-pno:{plugin}" for plugin in disabled),
            *("--benchmark-disable-gc", "--benchmark-quiet"),
        ]
        return int(pytest.main(arguments, plugins=[self]))


def test_speed(benchmark: BenchmarkFixture, session: Session, case_name: str) -> None:
    variants = session.implementation(session.cases[case_name], session.dtype)
    if not variants:
        pytest.skip("the library has no implementation of this case")
    wait_until_idle()
    estimates = []
    for variant in variants:
        variant()  # compiles, and starts threads
        estimates.append(median(measure_durations(variant, session.seconds * WARMUP_FRACTION)))
    estimate = min(estimates)
    index = estimates.index(estimate)
    iteration_count = math.ceil(MIN_ROUND_SECONDS / estimate)
    round_count = max(MIN_ROUND_COUNT, round(session.seconds / (estimate * iteration_count)))
    benchmark.pedantic(variants[index], rounds=round_count, iterations=iteration_count)
    session.measurements[case_name] = Measurement(
        median=benchmark.stats["median"],
        iqr=benchmark.stats["iqr"],
        variant=getattr(variants[index], "__name__", str(index)),
        date=datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
    )
