"""Fashion-MNIST's test accuracy in each precision. The argument is the data set's directory."""

import sys
from pathlib import Path

import numpy as np

import fastnn
from examples.image_data import load_fashion_mnist

DEFAULT_DIRECTORY = "/usr/share/datasets/fashion-mnist"
NETWORKS = {
    "256-128": lambda: fastnn.Network([256, 128], seed=0),
    "standardized, 400-200 with batch norm": lambda: fastnn.Network(
        [400, 200], batch_norm=True, preprocessing=[fastnn.preprocessing.Standardize()], seed=0
    ),
}
EPOCH_COUNT = 3
CALIBRATION_ROW_COUNT = 2000


def main(directory: str = DEFAULT_DIRECTORY) -> None:
    (x, y), (test_x, test_y) = load_fashion_mnist(Path(directory))
    print("| network | float32 | bf16 | int8 | int8, calibrated | its layers |\n|---|" + "--:|" * 5)
    for name, create_network in NETWORKS.items():
        network = create_network().fit(x, y, epochs=EPOCH_COUNT, progress=False)
        models = [fastnn.compile_model(network, precision=p) for p in ("float32", "bf16", "int8")]
        calibration_data = x[:CALIBRATION_ROW_COUNT]
        models.append(
            fastnn.compile_model(network, precision="int8", calibration_data=calibration_data)
        )
        cells = [f"{100 * np.mean(model.predict(test_x) == test_y):.2f}" for model in models]
        layers = models[-1].calibration.layers
        cells.append(
            ", ".join(f"{layer.precision} ({layer.relative_error:.1%})" for layer in layers)
        )
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
