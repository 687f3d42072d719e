"""Trains a small network with fastnn, and times scikit-learn's MLP on the same data.

With no argument it learns scikit-learn's bundled digits. Given a directory, it learns Fashion-MNIST
(Zalando Research, MIT licence).
"""

import time

import image_data
from sklearn.neural_network import MLPClassifier

import fastnn

HIDDEN = 256, 128, 100
EPOCHS = 20
BATCH_SIZE = 128


def main() -> None:
    data, test = image_data.load_from_command_line(__doc__)
    print("fastnn {version}, {isa}, threads: {threads}".format(**fastnn.info()), flush=True)

    network = fastnn.Network(HIDDEN, batch_norm=True, dropout=0.1, learning_rate=0.003, seed=0)
    schedule = fastnn.schedules.cosine(EPOCHS)
    start = time.perf_counter()
    network.fit(*data, epochs=EPOCHS, batch_size=BATCH_SIZE, schedule=schedule, progress=True)
    network_seconds = (time.perf_counter() - start) / EPOCHS
    print(f"\nTest accuracy: {network.evaluate(*test)['accuracy']:.4f}")
    print(
        f"fastnn:       {1000 * network_seconds:.1f} ms an epoch, over {EPOCHS} epochs", flush=True
    )

    peer = MLPClassifier(HIDDEN, batch_size=BATCH_SIZE).partial_fit(*data, classes=network.classes)
    start = time.perf_counter()
    peer.partial_fit(*data)
    peer_seconds = time.perf_counter() - start
    print(f"scikit-learn: {1000 * peer_seconds:.1f} ms an epoch, without batch norm and dropout")
    print(f"fastnn is {peer_seconds / network_seconds:.1f}x as fast.")


if __name__ == "__main__":
    main()
