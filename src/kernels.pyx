"""Every kernel, as one unit that the build compiles per instruction set and dtype.

The `def` functions trust their arguments: fastnn._checks has vetted them.
Strided loops are `for ... from ... by`, because `range` needs a literal step to become a C loop.
"""

from libc.math cimport INFINITY, NAN, exp, fabs, log, log1p, pow, sqrt
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

include "bindings/arrays.pxi"
include "bindings/array_checks.pxi"
include "simd/vector.pxd"

include "math/transpose.pxi"
include "math/activation_table.pxi"
include "math/post_ops.pxi"
include "bindings/post_ops.pxi"
include "math/channel_sums.pxi"

include "gemm/microkernel.pxi"
include "gemm/plan.pxi"
include "gemm/args.pxi"
include "gemm/output.pxi"
include "gemm/small_k.pxi"
include "gemm/pack.pxi"
include "gemm/bf16.pxi"
include "gemm/packed_weights.pxi"
include "gemm/tiled.pxi"
include "gemm/sparse_a.pxi"
include "gemm/masked.pxi"
include "gemm/skinny.pxi"
include "gemm/gemv.pxi"
include "gemm/csr.pxi"
include "gemm/driver.pxi"
include "gemm/split_k.pxi"
include "gemm/blas.pxi"
include "gemm/cost_model.pxi"

include "ops/linear.pxi"
include "ops/csr_linear.pxi"
include "ops/elementwise.pxi"
include "ops/batch_norm/apply.pxi"
include "ops/batch_norm/statistics.pxi"
include "ops/batch_norm/layer.pxi"
include "ops/losses/strip.pxi"
include "ops/losses/cross_entropy.pxi"
include "ops/losses/hinge.pxi"
include "ops/losses/pointwise.pxi"
include "ops/losses/weights.pxi"
include "ops/losses/driver.pxi"
include "ops/optim/spans.pxi"
include "ops/optim/max_norm.pxi"
include "ops/optim/driver.pxi"
include "ops/optim/sparse.pxi"
include "ops/hierarchical/step.pxi"
include "ops/hierarchical/predict.pxi"
include "ops/preprocessing/moments.pxi"
include "ops/preprocessing/transform.pxi"

include "network/rows.pxi"
include "network/stages.pxi"
include "network/training.pxi"
include "network/plan.pxi"
include "network/prediction.pxi"

include "bindings/elementwise.pxi"
include "bindings/batch_norm.pxi"
include "bindings/hierarchical.pxi"
include "bindings/linear.pxi"
include "bindings/losses.pxi"
include "bindings/optimizer.pxi"
