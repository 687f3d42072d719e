"""Compiled models against ONNX Runtime and OpenVINO, from the same ONNX file."""

import sys
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from bench.harness import Implementation, ShapeSampler, Variants, run_benchmark

ROW_COUNTS = (1, 50, 3000)
SMALL_NETWORKS = [(30, 64, 64, 3), (50, 100, 30, 1)]
MEDIUM_NETWORKS = [(100, 300, 170, 37), (784, 256, 128, 10)]
LARGE_NETWORKS = [(400, 400, 400, 10), (600, 900, 450, 20), (500, 1000, 1000, 100)]
CALIBRATION_ROW_COUNT = 200


@dataclass(frozen=True)
class Case:
    sizes: tuple[int, ...]
    rows: int
    precision: str = "float32"
    activation: str = "Relu"

    def __str__(self) -> str:
        activation = "" if self.activation == "Relu" else f" {self.activation.lower()}"
        return f"{self.precision} {'-'.join(map(str, self.sizes))}{activation}, {self.rows} rows"

    @property
    def group(self) -> str:
        return self.precision

    def create_input(self, rows: int | None = None) -> np.ndarray:
        shape = rows or self.rows, self.sizes[0]
        return np.random.default_rng(1).standard_normal(shape, np.float32)

    def create_model(self) -> Any:
        """He initialization, so that half of each ReLU's outputs are 0."""
        from onnx import TensorProto, helper, numpy_helper

        rng, nodes, tensors, name = np.random.default_rng(0), [], [], "x"
        for index, (k, n) in enumerate(pairwise(self.sizes)):
            if index:
                nodes.append(helper.make_node(self.activation, [name], [name := f"h{index}"]))
            for prefix, array in (
                ("w", rng.normal(0, (2 / k) ** 0.5, (k, n))),
                ("b", rng.normal(0, 0.1, n)),
            ):
                tensors.append(
                    numpy_helper.from_array(array.astype(np.float32), f"{prefix}{index}")
                )
            nodes.append(helper.make_node("MatMul", [name, f"w{index}"], [f"p{index}"]))
            nodes.append(helper.make_node("Add", [f"p{index}", f"b{index}"], [name := f"z{index}"]))
        inputs, outputs = (
            [helper.make_tensor_value_info(label, TensorProto.FLOAT, ["batch", size])]
            for label, size in (("x", self.sizes[0]), (name, self.sizes[-1]))
        )
        graph = helper.make_graph(nodes, "network", inputs, outputs, tensors)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)

    def create_quantized_models(self) -> list[bytes]:
        """ONNX Runtime's dynamic and static quantization, with 8-bit weights per channel."""
        from onnxruntime import quantization

        batches = [{"x": self.create_input(CALIBRATION_ROW_COUNT)}]

        class CalibrationReader(quantization.CalibrationDataReader):
            def get_next(self) -> dict[str, np.ndarray] | None:
                return batches.pop() if batches else None

        with TemporaryDirectory() as directory:
            source, dynamic, static = (Path(directory, f"{index}.onnx") for index in range(3))
            source.write_bytes(self.create_model().SerializeToString())
            quantization.quantize_dynamic(source, dynamic, per_channel=True)
            quantization.quantize_static(
                source,
                static,
                CalibrationReader(),
                per_channel=True,
                activation_type=quantization.QuantType.QUInt8,
            )
            return [dynamic.read_bytes(), static.read_bytes()]


def create_cases(sampler: ShapeSampler) -> list[Case]:
    drawn = [(*shape, 10) for shape in sampler.draw_shapes((30, 30, 30), (1000, 1000, 1000))]
    networks = [*SMALL_NETWORKS, *MEDIUM_NETWORKS, *LARGE_NETWORKS, *drawn]
    return [
        *(Case(sizes, rows) for sizes in networks for rows in ROW_COUNTS),
        *(Case(MEDIUM_NETWORKS[0], rows, activation="Tanh") for rows in ROW_COUNTS),
        *(Case(sizes, rows, "int8") for sizes in LARGE_NETWORKS for rows in ROW_COUNTS),
    ]


def get_thread_counts() -> list[int]:
    """The peers run with one thread and with all; the harness has set the affinity mask."""
    import os

    count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return sorted({1, count})


def with_fastnn(case: Case, dtype: str) -> Variants:
    import fastnn

    model = fastnn.compile_model(case.create_model(), precision=case.precision)
    x = case.create_input()
    return [lambda: model(x)]


def create_session(content: bytes, thread_count: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = thread_count, 3
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])


def with_onnxruntime(case: Case, dtype: str) -> Variants:
    is_float = case.precision == "float32"
    models = (
        [case.create_model().SerializeToString()] if is_float else case.create_quantized_models()
    )
    feeds = {"x": case.create_input()}
    sessions = [create_session(model, count) for count in get_thread_counts() for model in models]
    names = [output.name for output in sessions[0].get_outputs()]
    return [lambda session=session: session.run(names, feeds) for session in sessions]


def import_openvino() -> Any:
    if find_spec("openvino_telemetry"):
        sys.exit("Run `pip uninstall openvino-telemetry` first: it sends usage data.")
    import openvino

    return openvino


def with_openvino(case: Case, dtype: str) -> Variants:
    """With static shapes, and without copies of the input and the output."""
    openvino = import_openvino()
    core, x = openvino.Core(), case.create_input()
    models = [(case.create_model().SerializeToString(), "f32")]
    if case.precision == "int8":
        has_bf16 = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        models = [(case.create_quantized_models()[1], "f32"), *[(models[0][0], "bf16")] * has_bf16]
    variants = []
    for content, precision in models:
        for thread_count in get_thread_counts():
            model = core.read_model(content)
            model.reshape(list(x.shape))
            options = {
                "PERFORMANCE_HINT": "LATENCY",
                "INFERENCE_PRECISION_HINT": precision,
                "INFERENCE_NUM_THREADS": thread_count,
                "ENABLE_HYPER_THREADING": True,
            }
            request = core.compile_model(model, "CPU", options).create_infer_request()
            variants.append(lambda r=request: r.infer(x, share_inputs=True, share_outputs=True))
    return variants


IMPLEMENTATIONS: dict[str, Implementation] = {
    "fastnn": with_fastnn,
    "onnxruntime": with_onnxruntime,
    "openvino": with_openvino,
}

if __name__ == "__main__":
    run_benchmark(
        __doc__, create_cases, IMPLEMENTATIONS, ["onnxruntime", "openvino"], shape_count=4
    )
