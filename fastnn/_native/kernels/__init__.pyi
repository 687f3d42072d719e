# What each `<instruction set>_<dtype>` module offers: the `def` functions of src/ops.
# No module of this name exists at run time.

from typing import Protocol

from fastnn._native.kernels.batch_norm import BatchNormKernels
from fastnn._native.kernels.elementwise import ElementwiseKernels
from fastnn._native.kernels.embedding import EmbeddingKernels
from fastnn._native.kernels.executor import ExecutorKernels
from fastnn._native.kernels.hierarchical import HierarchicalKernels
from fastnn._native.kernels.layer_norm import LayerNormKernels
from fastnn._native.kernels.linear import LinearKernels
from fastnn._native.kernels.linear_cross_entropy import LinearCrossEntropyKernels
from fastnn._native.kernels.losses import LossesKernels
from fastnn._native.kernels.optim import OptimKernels
from fastnn._native.kernels.preprocessing import PreprocessingKernels

class Kernels(
    BatchNormKernels,
    ElementwiseKernels,
    EmbeddingKernels,
    LayerNormKernels,
    ExecutorKernels,
    HierarchicalKernels,
    LinearKernels,
    LinearCrossEntropyKernels,
    LossesKernels,
    OptimKernels,
    PreprocessingKernels,
    Protocol,
):
    __pyx_capi__: dict[str, object]
    def export_capsules(self, capsules: dict[str, object]) -> dict[str, object]: ...
