# The linear layers that only prediction uses: with a fixed summation order, in bf16, and in int8.

from ops.nodes.step cimport ExecutionContext, Step, count_vectors, get_input_data, get_output_data
from simd.vector cimport IS_FLOAT32
# requires: gemm/args.pxi gemm/fixed_order.pxi gemm/int8.pxi ops/linear.pxi ops/nodes/table.pxi


cdef inline InferenceProduct make_inference_product(
    const ExecutionContext* context, const Step* step
) noexcept nogil:
    cdef InferenceProduct product
    product.m = count_vectors(&step.output, context.batch_size)
    product.n, product.k = step.output.width, step.inputs[0].width
    product.x, product.y = get_input_data(context, step, 0), get_output_data(context, step)
    product.weights = make_operand(get_input_data(context, step, 1), product.n, 1)
    product.post_ops = get_step_post_ops(context, step)
    return product


cdef bint fixed_order_linear_node_forward(ExecutionContext* context, const Step* step) noexcept nogil:
    cdef InferenceProduct product = make_inference_product(context, step)
    if step.arguments[0]:
        product.weights = make_operand(product.weights.data, 1, product.k)
    product.is_packed, product.bias = step.arguments[1] != 0, get_input_data(context, step, 2)
    run_fixed_order_product(context.workspace, &product)
    return True


cdef bint bf16_linear_node_forward(ExecutionContext* context, const Step* step) noexcept nogil:
    cdef LinearArgs layer = make_linear_args(
        count_vectors(&step.output, context.batch_size), step.inputs[0].width, step.output.width,
        get_input_data(context, step, 0), NULL,
    )
    layer.dtype, layer.packed_weights = GEMM_BF16, PackedWeights(get_input_data(context, step, 1), GEMM_BF16)
    run_linear_forward(
        context.workspace, &layer, get_input_data(context, step, 2), get_step_post_ops(context, step),
        get_output_data(context, step),
    )
    return True


cdef bint int8_linear_node_forward(ExecutionContext* context, const Step* step) noexcept nogil:
    cdef InferenceProduct product = make_inference_product(context, step)
    run_int8_product(context.workspace, &product)
    return True


register_kernel("fixed_order_linear", fixed_order_linear_node_forward, NULL, NULL)
if IS_FLOAT32:
    register_kernel("bf16_linear", bf16_linear_node_forward, NULL, NULL)
    register_kernel("int8_linear", int8_linear_node_forward, NULL, NULL)
