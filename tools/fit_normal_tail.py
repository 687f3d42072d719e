"""Prints the coefficients of `compute_mills_ratio` in src/math/activations.

The function is P(Z > a) * exp(a**2 / 2) for a standard normal Z. It is fitted by a rational
function with Lawson's iteratively reweighted least squares, which approaches the minimax
relative error.
"""

import mpmath as mp

POINT_COUNT = 120
ITERATION_COUNT = 25


def fit_rational(degree: int, limit: float) -> tuple[list[float], list[float], float]:
    """Return the numerator, the denominator (one degree higher) and the error on [0, limit]."""
    angles = [mp.pi * (i + 0.5) / POINT_COUNT for i in range(POINT_COUNT)]
    fractions = [(1 - mp.cos(angle)) / 2 * limit / (limit + 4) for angle in angles]
    points = [4 * fraction / (1 - fraction) for fraction in fractions]
    values = [mp.ncdf(-a) * mp.exp(a * a / 2) for a in points]
    weights, divisors = [1] * POINT_COUNT, [(1 + a / 3) ** (degree + 1) for a in points]
    for _ in range(ITERATION_COUNT):
        rows, targets = [], []
        for a, value, weight, divisor in zip(points, values, weights, divisors, strict=True):
            scale = mp.sqrt(weight) / (value * divisor)
            powers = [scale * a**k for k in range(1, degree + 2)]
            rows.append(powers[:-1] + [-value * power for power in powers])
            targets.append(scale * (value - 0.5))
        solution = list(mp.lu_solve(mp.matrix(rows), mp.matrix(targets)))
        numerator, denominator = [0.5, *solution[:degree]], [1, *solution[degree:]]
        divisors = [mp.polyval(denominator[::-1], a) for a in points]
        errors = [
            abs(mp.polyval(numerator[::-1], a) / (divisor * value) - 1)
            for a, value, divisor in zip(points, values, divisors, strict=True)
        ]
        weights = [w * error / max(errors) for w, error in zip(weights, errors, strict=True)]
    return list(map(float, numerator)), list(map(float, denominator)), float(max(errors))


if __name__ == "__main__":
    mp.mp.dps = 80
    print("float32", *fit_rational(4, 13.5), sep="\n")
    print("float64", *fit_rational(9, 38), sep="\n")
