"""The kernels as C functions that need no GIL, for Cython, Numba and ctypes.

Cython code writes `from fastnn.cython_api cimport linear_forward_float32`. Other callers get a
function's address from `__pyx_capi__`, as `numba.extending.get_cython_function_address` does.
The functions run the instruction set that `fastnn.info()` reports, on fastnn's threads.

Each of these names has the suffixes `_float32` and `_float64`:

| Function | Computes |
|---|---|
| `linear_forward` | `y = dropout(activation(x @ w + bias))` |
| `linear_backward` | `dx`, `dw` and `db` |
| `batch_norm_forward` | `y`, the batch statistics and the running statistics |
| `batch_norm_backward` | `dx`, `dgamma` and `dbeta` |
| `softmax_cross_entropy` | the mean loss and its gradient |
| `hinge_loss` | the same |

`cython_api.pxd`, which is installed beside this module, gives their parameters and shapes. Each
returns a status code: `STATUS_OK` (0), `STATUS_INVALID_ARGUMENT` (1), `STATUS_INVALID_DATA` (2)
or `STATUS_OUT_OF_MEMORY` (3).
"""

from fastnn._dispatch import kernels as _kernels

__pyx_capi__: dict[str, object] = {
    name: capsule
    for module in _kernels.values()
    for name, capsule in module.export_capsules(module.__pyx_capi__).items()
}
