"""The demo's two data sets, as float32 rows of pixels between 0 and 1, with int64 labels."""

import argparse
import gzip
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Split(NamedTuple):
    images: np.ndarray
    labels: np.ndarray


def load_from_command_line(description: str) -> tuple[Split, Split]:
    """The digits, or Fashion-MNIST if a directory is given."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("directory", nargs="?", type=Path, help="holds Fashion-MNIST's .gz files")
    directory = parser.parse_args().directory
    try:
        data, test = load_fashion_mnist(directory) if directory else load_digit_images()
    except ValueError as error:
        parser.error(
            f"{error}.\nGive the directory with Fashion-MNIST's four files. Debian's package "
            "dataset-fashion-mnist puts them in /usr/share/datasets/fashion-mnist."
        )
    name = "Fashion-MNIST (Zalando Research, MIT licence)" if directory else "scikit-learn's digits"
    print(f"{name}: {len(data.labels)} training images, {len(test.labels)} test images")
    return data, test


def load_digit_images() -> tuple[Split, Split]:
    """The 8x8 digits that come with scikit-learn. Every fifth one is kept for testing."""
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    test = np.arange(len(labels)) % 5 == 0
    return _create_split(pixels[~test], labels[~test], 16), _create_split(
        pixels[test], labels[test], 16
    )


def load_fashion_mnist(directory: Path) -> tuple[Split, Split]:
    """Fashion-MNIST, by Zalando Research (MIT licence), from its four gzipped idx files."""

    def read_split(part: str) -> Split:
        pixels = _read_idx(directory / f"{part}-images-idx3-ubyte.gz", (28, 28))
        labels = _read_idx(directory / f"{part}-labels-idx1-ubyte.gz", ())
        if len(pixels) != len(labels):
            raise ValueError(
                f"{directory} has {len(pixels)} {part} images but {len(labels)} labels"
            )
        return _create_split(pixels, labels, 255)

    return read_split("train"), read_split("t10k")


def _create_split(pixels: np.ndarray, labels: np.ndarray, max_value: int) -> Split:
    images = np.divide(pixels.reshape(len(pixels), -1), max_value, dtype=np.float32)
    return Split(images, labels.astype(np.int64))


def _read_idx(path: Path, item_shape: tuple[int, ...]) -> np.ndarray:
    """An idx file is a type code and the shape, as big-endian 32-bit numbers, then the bytes."""
    if not path.is_file():
        raise ValueError(f"{path} does not exist")
    try:
        content = gzip.decompress(path.read_bytes())
        header = np.frombuffer(content, ">u4", 2 + len(item_shape))
        values = np.frombuffer(content, np.uint8, offset=header.nbytes)
        return values.reshape(header[1], *item_shape)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise ValueError(f"{path} cannot be read as a gzipped idx file: {error}") from None
