"""Measurements, saved between runs in one JSON file per benchmark and library."""

import json
from pathlib import Path
from typing import TypedDict


class Measurement(TypedDict):
    median: float  # seconds per call
    iqr: float
    variant: str
    date: str


Measurements = dict[str, Measurement]  # by case name


def load_measurements(path: Path) -> Measurements:
    return json.loads(path.read_text()) if path.exists() else {}


def save_measurements(path: Path, measurements: Measurements) -> None:
    """Merges `measurements` into the file, which may hold other cases."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(load_measurements(path) | measurements, indent=1))
