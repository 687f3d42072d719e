"""`run_benchmark`: selects the cases, starts one process per library, and reports."""

import argparse
import json
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

from bench.harness.options import parse_options
from bench.harness.output import describe_platform, write_report
from bench.harness.processes import Configuration
from bench.harness.report import Comparison, is_fastnn
from bench.harness.results import Measurements, load_measurements, save_measurements
from bench.harness.shapes import ShapeSampler, format_shape
from bench.harness.timing import Implementation

Case = TypeVar("Case")

# Imports fastnn from the checkout in argv[1], and then runs this checkout's module argv[2].
BASELINE_LAUNCHER = """
import runpy, sys
sys.path.insert(0, sys.argv.pop(1))
import fastnn
del sys.path[0]
runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
"""


@dataclass(frozen=True)
class Column:
    """One column of the report: an implementation, from this checkout or from `baseline`."""

    library: str
    baseline: Path | None = None

    def __str__(self) -> str:
        return f"{self.library}@{self.baseline.name}" if self.baseline else self.library


def run_benchmark(
    title: str,
    cases: Sequence[Case] | Callable[[ShapeSampler], Sequence[Case]],
    implementations: Mapping[str, Implementation],
    distributions: Sequence[str] = (),
    *,
    verify: Callable[[str, Sequence[Case], str], None] | None = None,
    measure_limit: Callable[[Case, Configuration], float | None] | None = None,
    **defaults: object,
) -> None:
    """Runs the calling module as a benchmark, with the command line's options.

    Parameters
    ----------
    title
        The report's heading.
    cases
        The cases, or a function that draws them. `str(case)` must identify the workload, since it
        is the key of saved results. An optional attribute `group` selects the summary row.
    implementations
        By library. Names that start with "fastnn" are compared with the fastest of the others.
    distributions
        The peers' distribution names, whose versions are reported.
    verify
        Called as `verify(library, cases, dtype)` after timing; raises if an output is wrong.
    measure_limit
        Returns a case's time in seconds at the hardware limit, for `--limits`. See `limits`.
    **defaults
        Option defaults, such as `seconds=0.02`.
    """
    module_name = sys.modules["__main__"].__spec__.name.removesuffix(".__main__")
    options = parse_options(module_name, title, list(implementations), defaults)
    if callable(cases):
        cases = cases(ShapeSampler(options.seed, options.shape_count))
    selected = select_cases(cases, options.cases)
    if options.list:
        print(*selected, sep="\n")
        return
    if options.worker:
        sys.exit(run_worker(options, selected, implementations, verify))

    config = Configuration.from_options(options.dtype, options.threads, options.isa)
    config.set_affinity()
    columns = [Column(library) for library in implementations]
    if options.baseline:
        baseline = options.baseline.resolve()
        columns += [Column(library, baseline) for library in filter(is_fastnn, implementations)]
    directory = config.output_directory / (
        module_name.partition(".")[2].replace(".", "_") or "kernels"
    )
    measured, failed = measure_columns(
        module_name, options, config, columns, [*selected], directory
    )

    limits = {}
    if options.limits and measure_limit:
        limits = {name: measure_limit(case, config) for name, case in selected.items()}
    comparison = Comparison(
        groups={name: getattr(case, "group", "") for name, case in selected.items()},
        results={str(each): load_measurements(directory / f"{each}.json") for each in columns},
        limits={name: seconds for name, seconds in limits.items() if seconds},
    )
    write_report(
        directory.with_suffix(".md"),
        f"# {title}",
        f"{describe_platform(distributions)} {config}, seed {options.seed}.",
        comparison.format_times(),
        comparison.format_summary(),
        comparison.describe_reuse({str(column): measured[column] for column in columns}),
    )
    if options.chart:
        from bench.harness.chart import draw_chart

        draw_chart(directory.with_suffix(".png"), config, comparison)
    if failed:
        sys.exit(f"Cases failed in: {', '.join(sorted(failed))}")


def select_cases(cases: Sequence[Case], patterns: Sequence[str]) -> dict[str, Case]:
    named = {format_shape(case) if type(case) is tuple else str(case): case for case in cases}
    selected = {
        name: case
        for name, case in named.items()
        if any(re.search(pattern, name) for pattern in patterns)
    }
    if not selected:
        sys.exit(f"No case matches --cases {' '.join(patterns)}; --list prints the names.")
    return selected


def measure_columns(
    module_name: str,
    options: argparse.Namespace,
    config: Configuration,
    columns: Sequence[Column],
    case_names: Sequence[str],
    directory: Path,
) -> tuple[dict[Column, Measurements], set[str]]:
    """Saves and returns the lowest median of each column and case, and the columns that failed."""
    pending = {column: case_names for column in columns if column.library in options.libraries}
    for column in pending:
        if options.reuse and not is_fastnn(column.library):
            saved = load_measurements(directory / f"{column}.json")
            pending[column] = [name for name in case_names if name not in saved]

    measured: dict[Column, Measurements] = {column: {} for column in columns}
    failed = set()
    # Libraries alternate, so that a slow period of a shared machine does not bias one of them.
    for repeat in range(options.repeats):
        for column, names in pending.items():
            if not names:
                continue
            print(f"Timing {column}, repeat {repeat + 1} of {options.repeats}", flush=True)
            verify = options.verify and repeat == 0
            measurements, errors = spawn_worker(module_name, config, column, names, verify)
            # A baseline is expected to lack the newer functions.
            if errors and not (column.baseline and measurements):
                print(errors, file=sys.stderr)
                failed.add(str(column))
            best = measured[column]
            for name, measurement in measurements.items():
                if name not in best or measurement["median"] < best[name]["median"]:
                    best[name] = measurement
            save_measurements(directory / f"{column}.json", best)
    return measured, failed


def spawn_worker(
    module_name: str, config: Configuration, column: Column, case_names: Sequence[str], verify: bool
) -> tuple[Measurements, str]:
    """Returns the measurements of one process, and its output if it failed."""
    launcher = ("-c", BASELINE_LAUNCHER, str(column.baseline)) if column.baseline else ("-m",)
    with TemporaryDirectory() as directory:
        request_path = Path(directory, "request.json")
        request = {"library": column.library, "case_names": case_names, "verify": verify}
        request_path.write_text(json.dumps(request))
        process = config.run_python(
            *launcher, module_name, *sys.argv[1:], f"--worker={request_path}"
        )
        errors = f"{process.stdout}\nExit status {process.returncode}" if process.returncode else ""
        return load_measurements(request_path.with_name("response.json")), errors


def run_worker(
    options: argparse.Namespace,
    cases: Mapping[str, Case],
    implementations: Mapping[str, Implementation],
    verify: Callable[[str, Sequence[Case], str], None] | None,
) -> int:
    from bench.harness.worker import Session

    request = json.loads(options.worker.read_text())
    requested = {name: cases[name] for name in request["case_names"]}
    session = Session(
        implementations[request["library"]], requested, options.dtype, options.seconds
    )
    status = session.run_cases()
    if verify and request["verify"]:
        verify(request["library"], list(requested.values()), options.dtype)
    save_measurements(options.worker.with_name("response.json"), session.measurements)
    return status
