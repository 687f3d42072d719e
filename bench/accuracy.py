"""Each kernel's float32 error against float64, beside PyTorch's on the same inputs."""

import argparse
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import fastnn
from bench.accuracy_cases import generate_cases
from bench.cases import DECAY, EPS, Array
from bench.harness.output import OUTPUT_DIRECTORY, describe_platform, format_table, write_report
from bench.libraries.with_torch import create_leaves, to_tensors

DROP_PROB = 0.3  # at 0.5 the scaling would be exact

LAYER_OUTPUTS = {
    "linear": ["y", "dx", "dw", "db"],
    "dropout": ["y", "dx"],
    "batch_norm": ["y", "dx", "dgamma", "dbeta", "running_mean", "running_var"],
}

METHOD = """\
Relative RMS error of float32 results, against PyTorch in float64 on the same float32 inputs.
All three use fastnn's ReLU and dropout mask. The ratio is fastnn's error over PyTorch's: below 1,
fastnn is closer. A loss is a single number, so its ratio depends on one rounding; `row losses` is
the steadier measure. Rounding the reference to float32 alone gives about 2.5e-08."""


def compute_fastnn_outputs(name: str, inputs: list[Array]) -> dict[str, Any]:
    function, layer = getattr(fastnn, name), name.removesuffix("_relu_dropout")
    if name == "softmax":
        return {"probs": function(inputs[0])}
    if layer not in LAYER_OUTPUTS:
        loss, grad = function(*inputs)
        return {"loss": loss, "row losses": function(*inputs, reduction="none")[0], "grad": grad}

    *arguments, dy = inputs
    running = {}
    if layer == "batch_norm":
        *arguments, mean, var = arguments
        running = {"running_mean": mean.copy(), "running_var": var.copy()}
    dropout_options = {"drop_prob": DROP_PROB, "seed": 1} if name.endswith("dropout") else {}
    y, cache = function(*arguments, **running, **dropout_options)
    gradients = getattr(fastnn, f"{name}_backward")(dy, cache)
    values = y, *([gradients] if layer == "dropout" else gradients), *running.values()
    return dict(zip(LAYER_OUTPUTS[layer], values, strict=True))


def compute_torch_loss(
    name: str, scores: torch.Tensor, labels: torch.Tensor, reduction: str
) -> torch.Tensor:
    if name == "hinge_loss":
        return functional.multi_margin_loss(scores, labels, reduction=reduction) * scores.shape[1]
    return functional.cross_entropy(scores, labels, reduction=reduction)


def compute_torch_outputs(
    name: str, inputs: list[Array], kept: Array, dtype: torch.dtype
) -> list[Any]:
    """The values of `compute_fastnn_outputs`, in the same order."""
    tensors = [each.to(dtype) if each.is_floating_point() else each for each in to_tensors(*inputs)]
    layer = name.removesuffix("_relu_dropout")
    if name == "softmax":
        return [tensors[0].softmax(1)]
    if layer not in LAYER_OUTPUTS:
        (scores,), labels = create_leaves(tensors[0]), tensors[1]
        loss, row_losses = (
            compute_torch_loss(name, scores, labels, reduction) for reduction in ("mean", "none")
        )
        return [loss, row_losses, *torch.autograd.grad(loss, scores)]

    *arguments, dy = tensors
    leaves, running = create_leaves(*arguments[:3]), arguments[3:]
    y = leaves[0]
    if layer == "linear":
        y = torch.addmm(leaves[2], *leaves[:2])
    elif layer == "batch_norm":
        y = functional.batch_norm(y, *running, *leaves[1:], True, 1 - DECAY, EPS)
    if name.endswith("dropout"):
        # One mask for all: a ReLU that flips on a rounding would swamp every other error.
        y = y * torch.tensor(kept, dtype=dtype).div_(1 - DROP_PROB)
    return [y, *torch.autograd.grad(y, leaves, dy), *running]


def compute_relative_error(actual: Any, expected: Array) -> float:
    return float(
        np.linalg.norm(np.asarray(actual, np.float64) - expected) / np.linalg.norm(expected)
    )


def measure_errors() -> Iterator[tuple[str, str, str, float, float]]:
    """Yields a function, its input, an output, and fastnn's and PyTorch's errors."""
    for name, description, inputs in generate_cases():
        fastnn_outputs = compute_fastnn_outputs(name, inputs)
        kept = np.asarray(fastnn_outputs.get("y", 0)) != 0
        peer_outputs, expected_outputs = (
            [value.detach().numpy() for value in compute_torch_outputs(name, inputs, kept, dtype)]
            for dtype in (torch.float32, torch.float64)
        )
        for (output, fastnn_output), peer_output, expected in zip(
            fastnn_outputs.items(), peer_outputs, expected_outputs, strict=True
        ):
            yield (
                name,
                description,
                output,
                compute_relative_error(fastnn_output, expected),
                compute_relative_error(peer_output, expected),
            )


def format_cells(
    name: str, description: str, output: str, fastnn_error: float, peer_error: float
) -> list[str]:
    ratio = fastnn_error / peer_error if peer_error else float("inf") if fastnn_error else 1.0
    return [name, description, output, f"{fastnn_error:.1e}", f"{peer_error:.1e}", f"{ratio:.2f}"]


def summarize_errors(rows: list[tuple[str, str, str, float, float]]) -> Iterator[list[str]]:
    """Yields each function's median and largest errors, without the single-number losses."""
    for name in dict.fromkeys(row[0] for row in rows):
        errors = np.array([row[3:] for row in rows if row[0] == name and row[2] != "loss"])
        values = *np.median(errors, axis=0), *errors.max(axis=0)
        worst_ratio = max(
            fastnn_error / peer_error for fastnn_error, peer_error in errors if peer_error
        )
        yield [name, *(f"{value:.1e}" for value in values), f"{worst_ratio:.2f}"]


def main() -> None:
    argparse.ArgumentParser(prog="python -m bench.accuracy", description=__doc__).parse_args()
    header = ["function", "input", "output", "fastnn", "PyTorch", "ratio"]
    summary_header = ["function", "median", "PyTorch's", "largest", "PyTorch's", "worst ratio"]
    rows = list(measure_errors())
    write_report(
        OUTPUT_DIRECTORY / "accuracy.md",
        f"# Accuracy ({fastnn.info()['isa']})",
        describe_platform(["torch"]),
        METHOD,
        format_table(header, [format_cells(*row) for row in rows], text_column_count=3),
        format_table(summary_header, list(summarize_errors(rows)), text_column_count=1),
    )


if __name__ == "__main__":
    main()
