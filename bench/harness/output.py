"""The output directory, and the formatting of reports."""

import platform
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
OUTPUT_DIRECTORY = ROOT / "build" / "bench"


def format_duration(seconds: float) -> str:
    if seconds >= 9.995:
        return f"{seconds:.1f} s"
    value, unit = (seconds * 1e6, "us") if seconds < 999.5e-6 else (seconds * 1e3, "ms")
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"


def format_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], text_column_count: int = 1
) -> str:
    """Returns a padded Markdown table, right-aligned after `text_column_count` columns."""
    lines = [header, *rows]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    rule = ["-" * (w - 1) + ("-" if i < text_column_count else ":") for i, w in enumerate(widths)]
    lines.insert(1, rule)

    def pad_cell(i: int, cell: str) -> str:
        return cell.ljust(widths[i]) if i < text_column_count else cell.rjust(widths[i])

    return "\n".join(
        f"| {' | '.join(pad_cell(*item) for item in enumerate(line))} |" for line in lines
    )


def get_cpu_name() -> str:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (s.partition(":") for s in lines)}
    name = fields.get("model name") or platform.processor() or platform.machine()
    # Virtual machines often report only a brand, so the numbers identify the core.
    if "cpu family" in fields:
        name += f" (family {fields['cpu family']}, model {fields['model']})"
    return name


def describe_platform(distributions: Iterable[str]) -> str:
    # Imported late: a process that times a peer must not load fastnn's OpenMP runtime first.
    import fastnn

    versions = [f"Python {platform.python_version()}", f"fastnn {fastnn.__version__}"]
    versions += [f"{name} {version(name)}" for name in distributions]
    return f"{get_cpu_name()}; {', '.join(versions)}."


def write_report(path: Path, *paragraphs: str) -> None:
    text = "\n\n".join(filter(None, paragraphs)) + "\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    print(f"\n{text}\nWrote {path.relative_to(ROOT)}")
