"""Every function, optimizer and interface on random shapes, to find where a peer is faster.

`--seed` draws other shapes. The range "huge" has ten times the elements of "large".
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from bench import (
    cases,
    inference,
    layers,
    libraries,
    losses,
    optim,
    residual,
    sparse_input,
    survey_variants,
    torch_backend,
    training,
)
from bench.epochs import Epoch
from bench.harness import Shape, ShapeSampler, Variants, format_shape, run_benchmark

LIBRARY_KERNELS = {  # the families that bench.libraries has, and their names there
    "linear_relu_dropout": "linear",
    "batch_norm": "batch_norm",
    "batch_norm_planes": "batch_norm",
    "cross_entropy": "cross_entropy",
    "hinge": "hinge",
}
POINTWISE = (*losses.LOSSES, *losses.ACTIVATIONS)
LAYERS = (
    *("layer_norm", "rms_norm", "linear_gelu", "linear_cross_entropy", "embedding"),
    *layers.ACTIVATIONS,
)
RANGES = {  # of the rows and of the columns
    "one row": ((1, 1), (10, 5000)),
    "tall": ((5000, 50000), (2, 40)),
    "wide": ((2, 40), (3000, 30000)),
    "odd": ((30, 600), (30, 1200)),
    "transposed": ((100, 1000), (50, 1200)),
    "large": ((1500, 4000), (1000, 2000)),
    "huge": ((5000, 12000), (3000, 6000)),
}
NETWORK_FAMILIES = ("epoch", "compiled_model", "compiled_model_int8", *optim.RULES)
NETWORK_RANGES = {  # of the batch size, the three layers' input widths, and the output width
    "small": ((1, 4, 8, 8, 2), (256, 100, 100, 100, 20)),
    "large": ((32, 100, 100, 100, 2), (1024, 1500, 1500, 1500, 200)),
}
EPOCH_STEP_COUNT = 20
CSR_FAMILIES = {"csr_forward": "forward", "csr_step": "step"}  # and their groups in sparse_input
CSR_RANGES = {  # of the rows, the inputs, the outputs, and the stored elements per row
    "one row": ((1, 100, 2, 2), (1, 20000, 200, 50)),
    "tiny": ((2, 20, 1, 1), (30, 300, 16, 10)),
    "one output": ((200, 500, 1, 3), (5000, 10000, 1, 60)),
    "odd": ((30, 500, 2, 3), (600, 10000, 100, 60)),
    "large": ((500, 5000, 30, 20), (2000, 20000, 300, 200)),
}
# Last, because importing PyTorch changes the threads on which fastnn's kernels run.
BLOCK_FAMILIES = ("residual_epoch", "torch_backend")
BLOCK_RANGES = {  # of the residual blocks' width, their count, and the batch size
    "small": ((16, 1, 16), (100, 4, 128)),
    "large": ((150, 1, 64), (500, 3, 512)),
}
TORCH_MODES = {"fastnn": "model", "torch": "fused"}  # bench.torch_backend also times Inductor
LIBRARIES = (*libraries.LIBRARIES, "onnxruntime", "scipy")


@dataclass(frozen=True)
class Case:
    family: str
    kind: str
    shape: Shape

    @property
    def group(self) -> str:
        return self.family

    def __str__(self) -> str:
        return f"{self.family}, {self.kind}, {format_shape(self.shape)}"


def draw_function_case(family: str, kind: str, sampler: ShapeSampler) -> Case:
    def draw_extent(low: int, high: int) -> int:
        return sampler.draw_shape([low], [high], f"{family} {kind}")[0] | (kind == "odd")

    shape = [draw_extent(*limits) for limits in RANGES[kind]]
    if family.startswith("linear") or family == "embedding":
        shape.append(draw_extent(2, 500))
    elif family == "batch_norm_planes":
        side = draw_extent(2, 14)
        long_axis = int(shape[1] > shape[0])
        shape[long_axis] = max(shape[long_axis] // side**2, 2)
        shape += [side, side]
    elif family in ("batch_norm", "batch_norm_relu_dropout"):
        shape[0] = max(shape[0], 2)
    return Case(family, kind, tuple(shape))


def draw_cases(sampler: ShapeSampler) -> list[Case]:
    families = (*LIBRARY_KERNELS, *survey_variants.INPUTS, *POINTWISE, *LAYERS)
    function_cases = [
        draw_function_case(family, kind, sampler)
        for family in families
        for kind in RANGES
        if kind != "transposed" or family not in LAYERS
    ]
    return function_cases + [
        Case(family, kind, sampler.draw_shape(*limits, family))
        for group, ranges in (
            (NETWORK_FAMILIES, NETWORK_RANGES),
            (CSR_FAMILIES, CSR_RANGES),
            (BLOCK_FAMILIES, BLOCK_RANGES),
        )
        for family in group
        for kind, limits in ranges.items()
    ]


def create_module_variants(module: object, library: str, *arguments: object) -> Variants:
    """Calls `module.with_<library>`, if the module has that implementation."""
    implementation: Callable[..., Variants] | None = getattr(module, f"with_{library}", None)
    return implementation(*arguments) if implementation else []


def create_network_variants(library: str, case: Case, dtype: str) -> Variants:
    batch_size, widths = case.shape[0], case.shape[1:]
    if case.family in optim.RULES:
        return create_module_variants(optim, library, optim.Case(case.family, widths), dtype)
    if case.family == "epoch":
        name = "fastnn-network" if library == "fastnn" else library
        epoch = Epoch(widths, batch_size + 1, (batch_size + 1) * EPOCH_STEP_COUNT)
        return (
            training.IMPLEMENTATIONS[name](epoch, dtype) if name in training.IMPLEMENTATIONS else []
        )
    if dtype != "float32":
        return []
    precision = "int8" if case.family.endswith("int8") else "float32"
    model = inference.Case(widths, batch_size, precision)
    return create_module_variants(inference, library, model, dtype)


def create_block_variants(library: str, case: Case, dtype: str) -> Variants:
    if case.family == "residual_epoch":
        implementation = residual.IMPLEMENTATIONS.get(library)
        return implementation(residual.Case(*case.shape), dtype) if implementation else []
    if library not in TORCH_MODES:
        return []
    from bench.torch_models import WORKLOADS, PreNormBlock, create_residual

    WORKLOADS[str(case)] = partial(create_residual, PreNormBlock, *case.shape)
    return torch_backend.create_variants(TORCH_MODES[library], str(case), dtype)


def create_variants(library: str, case: Case, dtype: str) -> Variants:
    transposed = case.kind == "transposed"
    if case.family in NETWORK_FAMILIES:
        return create_network_variants(library, case, dtype)
    if case.family in BLOCK_FAMILIES:
        return create_block_variants(library, case, dtype)
    if case.family in CSR_FAMILIES:
        density = case.shape[3] / case.shape[1]
        workload = sparse_input.Workload(CSR_FAMILIES[case.family], case.shape[:3], density)
        return create_module_variants(sparse_input, library, workload, dtype)
    if case.family in LAYERS:
        return create_module_variants(layers, library, layers.Case(case.family, case.shape), dtype)
    if case.family in POINTWISE:
        # The peers keep C order, their fastest for elementwise operations.
        rows, cols = case.shape
        order = "F" if transposed and library == "fastnn" else "C"
        pointwise_case = losses.Case(case.family, rows, cols, order)
        return create_module_variants(losses, library, pointwise_case, dtype)
    if library not in libraries.LIBRARIES:
        return []
    if transposed and library == "jax":
        return []  # it would reorder the input before the timing starts
    kernel = LIBRARY_KERNELS.get(case.family) or survey_variants.INPUTS[case.family]
    inputs = cases.Case(kernel, case.shape).create_inputs(dtype)
    if transposed:
        inputs = [np.asfortranarray(array) for array in inputs]
    if case.family in LIBRARY_KERNELS:
        return [*libraries.create_variants(library, kernel, inputs)]
    return create_module_variants(survey_variants, library, case.family, inputs)


if __name__ == "__main__":
    run_benchmark(
        "Random shapes",
        draw_cases,
        {library: partial(create_variants, library) for library in LIBRARIES},
        ["numpy", "torch", "jax", "onnxruntime", "scipy"],
        repeats=1,
        seconds=0.02,
    )
