"""The command-line options that every benchmark takes."""

import argparse
from collections.abc import Sequence
from pathlib import Path

QUICK_DEFAULTS = {"seconds": 0.03, "repeats": 1, "verify": False}


def parse_options(
    module_name: str, title: str, libraries: Sequence[str], defaults: dict[str, object]
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=f"python -m {module_name}", description=title)
    add = parser.add_argument_group("selection").add_argument
    add("--cases", nargs="+", metavar="REGEX", default=[""], help="names that match any of these")
    add("--list", action="store_true", help="print the selected case names and exit")
    add("--seed", type=int, default=0, help="of the random shapes")
    add("--shape-count", type=int, default=8, help="per range; default: %(default)s")
    add(
        "--libraries",
        nargs="+",
        choices=libraries,
        default=libraries,
        help="time only these; the report shows the others' saved results",
    )
    add("--reuse", action="store_true", help="time peers only on cases without a saved result")
    add("--baseline", type=Path, metavar="CHECKOUT", help="also time this built fastnn checkout")

    add = parser.add_argument_group("configuration").add_argument
    add("--dtype", choices=["float32", "float64"], default="float32")
    add("--threads", type=int, help="default: all that fastnn would use")
    add("--isa", help="default: the best available; avx2 also restricts the peers")

    add = parser.add_argument_group("measurement").add_argument
    add("--seconds", type=float, default=0.1, help="per case and repeat; default: %(default)s")
    add("--repeats", type=int, default=3, help="processes per library; default: %(default)s")
    add("--quick", action="store_true", help="default to --seconds 0.03 --repeats 1 --no-verify")
    add("--no-verify", dest="verify", action="store_false", help="skip the check of the outputs")
    add("--limits", action="store_true", help="also measure the FMA and bandwidth limits")
    add("--chart", action="store_true", help="also draw the speedups")
    add("--worker", type=Path, help=argparse.SUPPRESS)  # the request file of a timed process

    parser.set_defaults(**defaults)
    if parser.parse_args().quick:
        parser.set_defaults(**QUICK_DEFAULTS)
    options = parser.parse_args()
    for name in ("seconds", "repeats", "shape_count", "threads"):
        if (value := getattr(options, name)) is not None and value <= 0:
            parser.error(f"--{name.replace('_', '-')} must be positive, got {value}")
    if options.baseline and not (options.baseline / "fastnn").is_dir():
        parser.error(f"--baseline must be a fastnn checkout, got {options.baseline}")
    return options
