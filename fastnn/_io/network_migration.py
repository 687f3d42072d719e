"""Converts the description of a network from format 1 to format 2."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fastnn._io.container import ModelFile
from fastnn._ops.scalars import validate_integer
from fastnn._types import Array

MAX_QUANTITY_COUNT = 16  # format 1 recorded six at most


def migrate_network(content: ModelFile) -> None:
    """Rewrite `content` in place. Format 1 has no graph, which follows from the settings.

    Format 1 does not identify the data of an interrupted epoch, and after a failed fit its counters
    could describe different epochs. Only the step count is kept, so such an epoch starts again.
    """
    old = content.description
    history = _convert_history(old["history"])
    content.tensors["history"] = np.array(list(history.values()))
    output_count, classes = validate_integer("outputs", old["outputs"], 1), old["classes"]
    if classes and len(classes["values"]) != max(output_count, 2):
        raise ValueError(f"its classes do not fit {output_count} outputs")
    shape = [] if classes or (old["flat"] and output_count == 1) else [output_count]
    kept_names = ("settings", "dtype", "seed", "row_shape", "feature_names", "preprocessing")
    content.description = {name: old[name] for name in kept_names} | {
        "open_steps": [],
        "task": {
            "classes": classes,
            "target_shape": shape,
            "output_shape": shape,
            "target_names": None,
            "label_values": None,
            "predicts_values": False,
            "has_common_unit": False,
        },
        "counters": {
            "steps": old["tally"]["steps"],
            "rows": 0,
            "weight": 0,
            "loss": 0,
            "penalty": 0,
        },
        "epoch_key": "",
        "history": list(history),
        "checkpoint": old["best"] and _convert_best(old["best"], len(history["loss"])),
        "statistics": {
            "warmup_rows": 0,
            "weighted_rows": 0,
            "total_weight": 0,
            # A stratified split would hold out rows that the network has been trained on.
            "has_unstratified_split": "validation_loss" in history,
            "loss_key": "",
            "first_comparable_epoch": 0,
        },
    }


def _convert_history(records: list[dict[str, float]]) -> dict[str, Array]:
    names = dict.fromkeys(["loss", *(name for record in records for name in record)])
    if len(names) > MAX_QUANTITY_COUNT:
        raise ValueError(f"its history has {len(names)} quantities, above {MAX_QUANTITY_COUNT}")
    return {
        name: np.fromiter((record.get(name, math.nan) for record in records), float, len(records))
        for name in names
    }


def _convert_best(best: dict[str, Any], epoch_count: int) -> dict[str, Any]:
    key = str(best["contest"])
    value = float(best["value"]) * (1 if key.partition(" ")[0].endswith("loss") else -1)
    stalled_epochs = max(0, epoch_count - 1 - validate_integer("best epoch", best["epoch"], 0))
    return {
        "key": key,
        "best_value": value,
        "reference_value": value,
        "stalled_epochs": stalled_epochs,
    }
