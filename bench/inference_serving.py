"""Latency percentiles, throughput with several Python threads, and time to the first prediction.

Each library is measured in a process of its own, from files that the parent process wrote.
"""

import compileall
import json
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np

from bench.inference import Case, import_openvino

NETWORKS = [(30, 64, 64, 3), (600, 900, 450, 20)]
SECONDS = 0.4  # per measurement
PYTHON_THREAD_COUNT = 4
START_COUNT = 3

# Each defines `create_predictor()` from `path` and `thread_count`, with no import that a server
# would not need. OpenVINO needs one request per Python thread.
PROGRAMS = {
    "fastnn": """
import fastnn
fastnn.set_num_threads(thread_count)
model = fastnn.CompiledModel.load(path + ".safetensors")
create_predictor = lambda: model
""",
    "onnxruntime": """
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = thread_count or 0
session = onnxruntime.InferenceSession(path + ".onnx", options)
names = [session.get_outputs()[0].name]
create_predictor = lambda: lambda x: session.run(names, {"x": x})
""",
    "openvino": """
import openvino
options = {"INFERENCE_PRECISION_HINT": "f32"}
options["PERFORMANCE_HINT"] = "THROUGHPUT" if thread_count else "LATENCY"
model = openvino.Core().compile_model(path + ".onnx", "CPU", options)
def create_predictor():
    request = model.create_infer_request()
    return lambda x: request.infer(x, share_inputs=True, share_outputs=True)
""",
}
Predict = Callable[[np.ndarray], object]


def load_model(library: str, path: str, thread_count: int | None) -> Callable[[], Predict]:
    namespace = {"path": path, "thread_count": thread_count}
    exec(PROGRAMS[library], namespace)
    return namespace["create_predictor"]


def measure_latencies(predict: Predict, x: np.ndarray) -> np.ndarray:
    timestamps = [time.perf_counter()]
    while timestamps[-1] - timestamps[0] < SECONDS:
        predict(x)
        timestamps.append(time.perf_counter())
    return np.diff(timestamps)


def measure_serving(library: str, path: str, width: int) -> list[float]:
    """Returns one row's p50 and p99 in microseconds, and thousands of rows per second."""
    rng = np.random.default_rng(0)
    row, batch = (rng.standard_normal((rows, width), np.float32) for rows in (1, 50))
    predict = load_model(library, path, None)()
    measure_latencies(predict, row)
    results = list(1e6 * np.percentile(measure_latencies(predict, row), [50, 99]))
    del predict
    create_predictor = load_model(library, path, 1)
    predictors = [create_predictor() for _ in range(PYTHON_THREAD_COUNT)]
    with ThreadPoolExecutor(PYTHON_THREAD_COUNT) as pool:
        for x in (row, batch):
            start = time.perf_counter()
            call_count = sum(
                map(len, pool.map(measure_latencies, predictors, [x] * len(predictors)))
            )
            results.append(call_count * len(x) / (time.perf_counter() - start) / 1000)
    return results


def measure_start(library: str, path: str, width: int) -> float:
    """Returns the milliseconds from the process's start to its first prediction."""
    code = (
        f"import numpy, time\npath, thread_count = {path!r}, None\n{PROGRAMS[library]}\n"
        f"create_predictor()(numpy.ones((1, {width}), 'float32'))\nprint(time.time())"
    )
    durations = []
    for _ in range(START_COUNT):
        start = time.time()
        durations.append(float(subprocess.check_output([sys.executable, "-c", code])) - start)
    return 1000 * median(durations)


def main() -> None:
    import fastnn

    import_openvino()
    compileall.compile_dir(fastnn.__path__[0], quiet=1)  # as pip does for the peers
    columns = ["p50, us", "p99, us", "1 row, krows/s", "50 rows, krows/s", "start, ms"]
    print("| network | library |", " | ".join(columns), "|\n|---|---|" + "--:|" * len(columns))
    for sizes in NETWORKS:
        with TemporaryDirectory() as directory:
            path, source = str(Path(directory, "model")), Case(sizes, 1).create_model()
            Path(f"{path}.onnx").write_bytes(source.SerializeToString())
            fastnn.compile_model(source).save(f"{path}.safetensors")
            for library in PROGRAMS:
                command = [sys.executable, "-m", __spec__.name, library, path, str(sizes[0])]
                results = json.loads(subprocess.check_output(command))
                results.append(measure_start(library, path, sizes[0]))
                cells = " | ".join(f"{value:.1f}" for value in results)
                print(f"| {'-'.join(map(str, sizes))} | {library} | {cells} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        print(json.dumps(measure_serving(sys.argv[1], sys.argv[2], int(sys.argv[3]))))
