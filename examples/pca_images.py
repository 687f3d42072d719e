"""Draws Fashion-MNIST's top 144 principal components, and what reducing and whitening do.

python examples/pca_images.py /usr/share/datasets/fashion-mnist pca.png
"""

import argparse
from pathlib import Path

import numpy as np
from image_data import load_fashion_mnist
from matplotlib.figure import Figure

from fastnn.preprocessing import PCA

COMPONENTS = 144
SHOWN = 49
SIDE = 28


def tile_images(images: np.ndarray) -> np.ndarray:
    """A square number of flat images as one picture, with NaN between them."""
    across = round(len(images) ** 0.5)
    tiles = images.reshape(across, across, SIDE, SIDE)
    tiles = np.pad(tiles, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=np.nan)
    return tiles.swapaxes(1, 2).reshape(across * (SIDE + 2), -1)


def normalize_contrast(images: np.ndarray) -> np.ndarray:
    """Takes 0 to mid-grey, and each image's largest magnitude to black or white."""
    return 0.5 + 0.5 * images / abs(images).max(axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path, help="with Fashion-MNIST's four gzipped idx files")
    parser.add_argument("picture", type=Path, nargs="?", default=Path("pca_images.png"))
    options = parser.parse_args()
    try:
        train, test = load_fashion_mnist(options.directory)
    except ValueError as error:
        parser.error(str(error))

    pca = PCA(COMPONENTS, whiten=True).fit(train.images)
    images = test.images[:SHOWN]
    whitened = pca.transform(images)
    kept = pca.explained_variance_ratio_.sum()
    panels = {
        "Test images": images,
        f"Top {COMPONENTS} components": normalize_contrast(pca.components_),
        f"Reduced: {kept:.0%} of the variance": pca.inverse_transform(whitened),
        "Whitened, turned back into pixels": normalize_contrast(whitened @ pca.components_),
    }
    figure = Figure(figsize=(10, 10.5), layout="constrained")
    for axes, (title, panel) in zip(figure.subplots(2, 2).flat, panels.items(), strict=True):
        axes.imshow(tile_images(panel), cmap="gray", vmin=0, vmax=1)
        axes.set_title(title)
        axes.set_axis_off()
    figure.savefig(options.picture)
    print(f"{COMPONENTS} components keep {kept:.1%} of the variance. Wrote {options.picture}")


if __name__ == "__main__":
    main()
