"""Builds graphs with random arrays, and evaluates them node by node with the reference."""

import numpy as np

from fastnn import reference
from fastnn._graph import Graph, ParameterSpec


class GraphBuilder:
    def __init__(self, batch_size, seed=0):
        self.graph, self.arrays = Graph(), {}
        self.batch_size, self.rng = batch_size, np.random.default_rng(seed)

    def add_input(self, shape, array=None, element_type="float"):
        name = self.graph.add_input(f"input{len(self.arrays)}", shape, element_type)
        if array is None:
            array = self.rng.standard_normal((self.batch_size, *shape))
        self.arrays[name] = array
        return name

    def add_parameter(self, shape, offset=0.0, scale=1.0, **options):
        name = f"parameter{len(self.arrays)}"
        self.arrays[name] = np.asarray(offset + scale * self.rng.standard_normal(shape))
        return self.graph.add_parameter(name, ParameterSpec(shape, **options))

    def add_linear(self, x, width, transposed=False, **options):
        shape = (self.get_shape(x)[-1], width)
        weight = self.add_parameter(
            shape[::-1] if transposed else shape, scale=shape[0] ** -0.5, **options
        )
        bias = self.add_parameter((width,))
        return self.graph.add_node("linear", x, weight, bias, transposed=transposed)

    def add_batch_norm(self, x, **attributes):
        shape = self.get_shape(x)[:1]
        gamma, beta = self.add_parameter(shape, 1.0, 0.1), self.add_parameter(shape)
        mean = self.add_parameter(shape, trainable=False)
        variance = self.add_parameter(shape, 2.0, 0.1, trainable=False)
        return self.graph.add_node("batch_norm", x, gamma, beta, mean, variance, **attributes)

    def get_shape(self, name):
        return self.graph.values[name].shape

    def copy_arrays(self, dtype):
        return {
            name: array.astype(
                dtype if self.graph.values[name].element_type == "float" else array.dtype
            )
            for name, array in self.arrays.items()
        }


def evaluate_graph(graph, arrays, seed=0):
    values = dict(arrays)
    for node in graph.nodes:
        inputs = [values.get(name) for name in node.inputs]
        values[node.output] = evaluate_node(graph, node, inputs, seed)
    return [values[name] for name in graph.outputs]


def permute_rows(x, axes, batch_axes=1):
    return x.transpose(*range(batch_axes), *(batch_axes + axis for axis in axes)) if axes else x


def evaluate_node(graph, node, inputs, seed):
    x, options = inputs[0], node.attributes
    batch_axes = int(graph.values[node.inputs[0]].batched)
    axis = options.get("axis", 0)
    axis += batch_axes * (axis >= 0)
    match node.operator:
        case "linear":
            weight = inputs[1].T if options["transposed"] else inputs[1]
            return x @ weight + (0 if inputs[2] is None else inputs[2])
        case "activation":
            return getattr(reference, options["function"])(x)[0]
        case "dropout":
            return reference.dropout(x, drop_prob=options["drop_prob"], seed=seed + node.stream_id)[
                0
            ]
        case "affine":
            return x * options["scale"] + options["shift"]
        case "add" | "subtract" | "multiply" | "divide":
            return getattr(np, node.operator)(*inputs)
        case "reshape":
            return x.reshape(x.shape[:batch_axes] + options["shape"])
        case "concatenate":
            return np.concatenate(inputs, axis)
        case "slice":
            return x.take(range(options["start"], options["stop"]), axis)
        case "reduce":
            start = 0 if options["over_batch"] else batch_axes + options["start"]
            axes = tuple(range(start, batch_axes + options["stop"]))
            return np.asarray(x.mean(axes) if options["mean"] else x.sum(axes))
        case "permute":
            return permute_rows(x, options["axes"], batch_axes)
        case "expand":
            return np.broadcast_to(x, x.shape[:batch_axes] + options["shape"])
        case "matmul":
            return permute_rows(x, options["a_axes"]) @ permute_rows(inputs[1], options["b_axes"])
        case "grouped_linear":
            weight = inputs[1].swapaxes(1, 2) if options["transposed"] else inputs[1]
            return (x.swapaxes(0, 1) @ weight).swapaxes(0, 1)
        case "masked_softmax":
            is_masked = np.isneginf(x).all(-1, keepdims=True)
            return reference.softmax(np.where(is_masked, 0, x)) * ~is_masked
        case "softmax":
            return reference.softmax(x.reshape(-1, x.shape[-1])).reshape(x.shape)
        case "batch_norm":
            mean, variance = inputs[3].copy(), inputs[4].copy()
            return reference.batch_norm(
                *inputs[:3], running_mean=mean, running_var=variance, training=options["training"]
            )[0]
        case "layer_norm":
            if options["centered"]:
                return reference.layer_norm(*inputs, eps=options["eps"])[0]
            return reference.rms_norm(*inputs[:2], eps=options["eps"])[0]
        case "embedding":
            return reference.embedding(*inputs)[0]
        case "linear_cross_entropy":
            weight = inputs[1].T if options["transposed"] else inputs[1]
            value, _ = reference.linear_cross_entropy(
                x,
                weight,
                *inputs[2:4],
                sample_weight=inputs[4],
                label_smoothing=options["parameter"],
            )
            return np.asarray(value)
        case "loss":
            loss = {"cross_entropy": "softmax_cross_entropy"}.get(options["kind"], options["kind"])
            value, _ = getattr(reference, loss)(
                x, inputs[1], sample_weight=inputs[2], reduction=options["reduction"]
            )
            return np.asarray(value)
    raise NotImplementedError(node.operator)


def add_random_node(builder, names):
    """Extends a graph whose values `names` are batched, and returns the new value."""
    rng, graph = builder.rng, builder.graph
    x = names[-1] if rng.random() < 0.7 else rng.choice(names).item()
    shape = builder.get_shape(x)
    partner = rng.choice([name for name in names if builder.get_shape(name) == shape]).item()
    axis = int(rng.integers(len(shape)))
    match rng.integers(14):
        case 0 | 1:
            width = int(rng.choice([shape[-1], 1, 5, 17, 40]))
            return builder.add_linear(x, width, transposed=bool(rng.integers(2)))
        case 2 | 3:
            return graph.add_node(
                "activation",
                x,
                function=rng.choice(["relu", "relu", "tanh", "logistic", "gelu", "elu"]),
            )
        case 4:
            return graph.add_node("dropout", x, drop_prob=0.3)
        case 5:
            return graph.add_node("add", *rng.permutation([x, partner]).tolist())
        case 6:
            return graph.add_node(rng.choice(["subtract", "multiply"]).item(), x, partner)
        case 7:
            extents = tuple(n if rng.random() < 0.6 else 1 for n in shape[axis:])
            constant = builder.add_parameter(extents, 2.0, 0.2)
            operator = rng.choice(["add", "subtract", "multiply", "divide"]).item()
            swaps = operator != "divide" and rng.random() < 0.5
            return graph.add_node(operator, *[x, constant][:: -1 if swaps else 1])
        case 8:
            return graph.add_node("concatenate", x, partner, x, axis=axis)
        case 9:
            start = int(rng.integers(shape[axis]))
            return graph.add_node("slice", x, start=start, stop=shape[axis], axis=axis)
        case 10:
            mean = graph.add_node("reduce", x, start=axis, stop=axis + 1, mean=True)
            mean = graph.add_node("reshape", mean, shape=(*shape[:axis], 1, *shape[axis + 1 :]))
            return graph.add_node(rng.choice(["add", "multiply"]).item(), x, mean)
        case 11:
            return builder.add_batch_norm(x, training=bool(rng.integers(2)))
        case 12:
            return graph.add_node("softmax", x)
    return graph.add_node("affine", x, scale=rng.choice([1.0, -0.5]), shift=0.25)


def build_random_graph(seed):
    builder = GraphBuilder([7, 33, 150][seed % 3], seed)
    names = [builder.add_input([(9,), (3, 20), (2, 3, 4), (70,)][seed % 4])]
    for _ in range(2 + seed % 9):
        names.append(add_random_node(builder, names))
    builder.graph.outputs = [names[-1], *([names[len(names) // 2]] if seed % 5 == 0 else [])]
    return builder
