"""The compiled modules: `runtime`, and the kernels as `<instruction set>_<dtype>`."""
