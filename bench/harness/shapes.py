"""Reproducible random shapes."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

Shape = tuple[int, ...]


def format_shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


@dataclass(frozen=True)
class ShapeSampler:
    """Draws shapes from `--seed`. A draw depends only on the seed, the range and `key`."""

    seed: int
    shape_count: int  # --shape-count

    def draw_shapes(
        self, low: Sequence[int], high: Sequence[int], key: str = "", count: int | None = None
    ) -> list[Shape]:
        """Returns `count` shapes, by size, with each extent log-uniform in [low, high].

        The sample is a Latin hypercube: each axis has one extent in each of `count` strata, so a
        small sample still covers the range.
        """
        count = count or self.shape_count
        generator = random.Random(f"{self.seed} {key} {tuple(low)} {tuple(high)}")
        axes = [
            [
                round(minimum * (maximum / minimum) ** ((stratum + generator.random()) / count))
                for stratum in generator.sample(range(count), count)
            ]
            for minimum, maximum in zip(low, high, strict=True)
        ]
        return sorted(zip(*axes, strict=True), key=math.prod)

    def draw_shape(self, low: Sequence[int], high: Sequence[int], key: str = "") -> Shape:
        return self.draw_shapes(low, high, key, count=1)[0]
