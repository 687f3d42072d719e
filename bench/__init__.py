"""Benchmarks. Run them from the root of the checkout; each takes `--help`.

python -m bench              the kernels against NumPy, PyTorch and JAX
python -m bench.survey       every function on random shapes
python -m bench.overheads    the cost of a tiny call, and of the import
python -m bench.contention   speed beside other thread pools and processes
python -m bench.accuracy     float32 error, beside PyTorch's

`make bench-all` runs these and the benchmarks of the other modules. `bench.harness` explains how to
add one.
"""
