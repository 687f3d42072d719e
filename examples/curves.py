"""Plots learning curves with and without dropout and batch norm, into curves.png.

With no argument it learns scikit-learn's bundled digits. Given a directory, it learns Fashion-MNIST
(Zalando Research, MIT licence).
"""

import image_data
from matplotlib.figure import Figure

import fastnn

EPOCHS = 30
VARIANTS = {
    "plain": {},
    "dropout 0.3": {"dropout": 0.3},
    "batch norm": {"batch_norm": True},
    "both": {"dropout": 0.3, "batch_norm": True},
}
PANELS = {
    "loss": "Training loss",
    "validation_loss": "Validation loss",
    "validation_accuracy": "Validation accuracy",
}


def main() -> None:
    data, _ = image_data.load_from_command_line(__doc__)
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    panels = figure.subplots(1, len(PANELS))
    for name, options in VARIANTS.items():
        network = fastnn.Network((256, 128), seed=0, **options)
        history = network.fit(*data, epochs=EPOCHS, validation=0.2).history
        print(f"{name:12} lowest validation loss {min(history['validation_loss']):.3f}")
        for panel, (quantity, title) in zip(panels, PANELS.items(), strict=True):
            panel.plot(range(1, EPOCHS + 1), history[quantity], label=name)
            panel.set(title=title, xlabel="epoch")
    panels[0].legend()
    figure.savefig("curves.png", dpi=120)
    print("Wrote curves.png")


if __name__ == "__main__":
    main()
