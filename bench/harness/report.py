"""The tables of a run: times, speedups and their summary."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import geometric_mean

from bench.harness.output import format_duration, format_table
from bench.harness.results import Measurements


def is_fastnn(column: str) -> bool:
    return column.startswith("fastnn")


@dataclass(frozen=True)
class Comparison:
    groups: Mapping[str, str]  # by case name, in report order
    results: Mapping[str, Measurements]  # by column; "library@checkout" is a baseline
    limits: Mapping[str, float]  # seconds at the hardware limit, by case name

    def get_medians(self, column: str) -> dict[str, float]:
        measurements = self.results[column]
        return {name: measurements[name]["median"] for name in self.groups if name in measurements}

    def compute_speedups(self) -> dict[str, dict[str, float]]:
        """Returns each comparison's time ratios by case: over the fastest peer, or a baseline."""
        peers = [self.get_medians(column) for column in self.results if not is_fastnn(column)]
        fastest = {
            name: min(peer[name] for peer in peers if name in peer)
            for name in self.groups
            if any(name in peer for peer in peers)
        }
        speedups = {}
        for column in filter(is_fastnn, self.results):
            library, _, checkout = column.partition("@")
            reference = self.get_medians(column) if checkout else fastest
            speedups[f"{library} over {checkout or 'peers'}"] = {
                name: reference[name] / seconds
                for name, seconds in self.get_medians(library).items()
                if name in reference
            }
        return {label: ratios for label, ratios in speedups.items() if ratios}

    def split_by_group(self, ratios: Mapping[str, float]) -> dict[str, dict[str, float]]:
        grouped: dict[str, dict[str, float]] = {}
        for name, ratio in ratios.items():
            grouped.setdefault(self.groups[name], {})[name] = ratio
        return grouped

    def format_times(self) -> str:
        cells = {
            column: {name: format_duration(seconds) for name, seconds in medians.items()}
            for column in self.results
            if (medians := self.get_medians(column))
        }
        for label, ratios in self.compute_speedups().items():
            cells[label] = {name: f"{ratio:.2f}x" for name, ratio in ratios.items()}
        if self.limits:
            medians = self.get_medians(next(filter(is_fastnn, self.results)))
            cells["of limit"] = {
                name: f"{seconds / medians[name]:.0%}"
                for name, seconds in self.limits.items()
                if name in medians
            }
        rows = [[name, *(each.get(name, "") for each in cells.values())] for name in self.groups]
        return format_table(["case", *cells], rows)

    def format_summary(self) -> str:
        rows = []
        for label, ratios in self.compute_speedups().items():
            grouped = self.split_by_group(ratios)
            for group, values in (
                grouped | {"all": ratios} if len(grouped) > 1 else grouped
            ).items():
                summary = geometric_mean(values.values()), min(values.values())
                slower_count = sum(value < 1 for value in values.values())
                cells = [
                    *(f"{value:.2f}x" for value in summary),
                    f"{slower_count} of {len(values)}",
                ]
                rows.append([label, group or "all", *cells])
        header = ["speedup", "cases", "geometric mean", "worst", "slower"]
        return format_table(header, rows, text_column_count=2) if rows else ""

    def describe_reuse(self, measured: Mapping[str, Measurements]) -> str:
        """Names the columns with saved results that are absent from `measured`."""
        notes = []
        for column, saved in self.results.items():
            reused = self.get_medians(column).keys() - measured[column].keys()
            if reused:
                notes.append(f"{column} ({min(saved[name]['date'] for name in reused)})")
        return f"Reused from an earlier run: {', '.join(notes)}." if notes else ""
