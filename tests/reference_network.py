"""The steps that `Network` should make, as a float64 loop over `fastnn.reference`."""

import numpy as np

from fastnn import layers, reference
from fastnn._training.model import DROPOUT_STREAM, SHUFFLE_STREAM, derive_seed
from fastnn._training.optimizer import OPTIMIZERS
from fastnn.reference import hierarchical
from fastnn.reference import optim as reference_optim
from fastnn.reference._random import split_mix

LOSSES = {
    "cross_entropy": (reference.softmax_cross_entropy, {}),
    "hierarchical_softmax": (reference.softmax_cross_entropy, {}),  # of its log probabilities
    "hinge": (reference.hinge_loss, {}),
    "squared_hinge": (reference.hinge_loss, {"squared": True}),
    "sigmoid_cross_entropy": (reference.sigmoid_cross_entropy, {}),
    "binary_hinge": (reference.binary_hinge_loss, {}),
    "squared_binary_hinge": (reference.binary_hinge_loss, {"squared": True}),
    "squared_error": (reference.squared_error, {}),
    "absolute_error": (reference.absolute_error, {}),
    "huber": (reference.huber_loss, {}),
    "poisson": (reference.poisson_loss, {"half_deviance": True}),
    "quantile": (reference.quantile_loss, {}),
}


def compute_order(row_count, seed, epoch):
    key = split_mix((derive_seed(seed, SHUFFLE_STREAM) + epoch) % 2**64)
    order = np.arange(row_count)
    for i in range(row_count):
        j = i + split_mix((key + i) % 2**64) % (row_count - i)
        order[[i, j]] = order[[j, i]]
    return order


class ReferenceNetwork:
    """Starts from a `Network`'s public arrays. Training must start before its first epoch."""

    def __init__(self, network):
        model = network._model
        self.settings = network.settings
        self.layers = model.settings.create_layers()
        self.arrays = {name: a.astype(np.float64) for name, a in network.parameters.items()}
        self.trained = [name for name, spec in model.graph.parameters.items() if spec.trainable]
        self.stream_count, self.step_count = model.graph.stream_count, 0
        self.tree, self.scaling = model.loss.tree, model.parameters.reparameterization
        if self.tree:
            nodes = [self.arrays[name] for name in self.trained[-2:]]
            self.head = hierarchical.HierarchicalSoftmax.from_arrays(self.tree, *nodes)
            self.head_optimizer = self.create_optimizer(nodes)
            del self.trained[-2:]
        else:
            self.layers.append(layers.Linear(1))
        self.shift, self.scale = 0.0, 1.0
        if self.scaling:
            self.shift, self.scale = self.scaling.shift, self.scaling.scale
            weight, bias = map(self.arrays.get, self.scaling.names)
            weight /= self.scale
            bias[:] = (bias - self.shift) / self.scale
        if self.trained:
            self.optimizer = self.create_optimizer([self.arrays[name] for name in self.trained])

    def get_public_arrays(self):
        if not self.scaling:
            return self.arrays
        weight, bias = map(self.arrays.get, self.scaling.names)
        public = weight * self.scale, bias * self.scale + self.shift
        return self.arrays | dict(zip(self.scaling.names, public, strict=True))

    def create_optimizer(self, arrays):
        settings = self.settings
        return getattr(reference_optim, OPTIMIZERS[settings["optimizer"]].__name__)(
            arrays,
            lr=settings["learning_rate"],
            **{name: settings[name] for name in ("l1", "l2", "max_norm")},
            **settings["optimizer_options"],
        )

    def forward(self, x, mode="prediction"):
        """`mode` is "prediction", "training" or "calibration"."""
        self.counts, self.mode = {}, mode
        x, tape = self.forward_layers(self.layers, x)
        if self.tree and mode == "prediction":
            return self.head.probabilities(x, log=True), tape
        return x * self.scale + self.shift, tape

    def forward_layers(self, sequence, x):
        tape = []
        for layer in sequence:
            if isinstance(layer, layers.Residual):
                branch, cache = self.forward_layers(layer.layers, x)
                x, function, names = x + branch, "residual", ()
            elif call := self.describe_call(layer):
                function, names, options = call
                x, cache = getattr(reference, function)(x, *map(self.arrays.get, names), **options)
            else:
                continue
            tape.append((function, names, cache))
        return x, tape

    def describe_call(self, layer):
        """Return the function's name, its arrays' names and its options, or None to skip it."""

        def get_names(kind, *parts):
            self.counts[kind] = self.counts.get(kind, -1) + 1
            return [f"{kind}{self.counts[kind]}.{part}" for part in parts]

        match layer:
            case layers.Linear():
                return "linear", get_names("dense", "weight", "bias"), {}
            case layers.LayerNorm():
                return "layer_norm", get_names("layer_norm", "gamma", "beta"), {"eps": layer.eps}
            case layers.RMSNorm():
                return "rms_norm", get_names("rms_norm", "gamma"), {"eps": layer.eps}
            case layers.BatchNorm():
                *names, mean, variance = get_names(
                    "norm", "gamma", "beta", "running_mean", "running_var"
                )
                options = {"training": self.mode != "prediction", "decay": 0.0, "eps": layer.eps}
                options |= {"running_mean": self.arrays[mean], "running_var": self.arrays[variance]}
                return "batch_norm", names, options
            case layers.Activation() if layer.function != "identity":
                return layer.function, (), {}
            case layers.Dropout() if layer.drop_prob and self.mode == "training":
                get_names("dropout")
                offset = self.step_count * self.stream_count + self.counts["dropout"]
                seed = (derive_seed(self.settings["seed"], DROPOUT_STREAM) + offset) % 2**64
                return "dropout", (), {"drop_prob": layer.drop_prob, "seed": seed}

    def backward(self, tape, gradient, gradients):
        for function, names, cache in reversed(tape):
            if function == "residual":
                gradient = gradient + self.backward(cache, gradient, gradients)
                continue
            gradient = getattr(reference, f"{function}_backward")(gradient, cache)
            if names:
                gradients.update(zip(names, gradient[1:], strict=True))
                gradient = gradient[0]
        return gradient

    def compute_loss(self, scores, y, weights):
        function, options = LOSSES[self.settings["loss"]]
        options = options | self.settings["loss_options"]
        return function(scores, y, sample_weight=weights, **options)

    def standardize_gradient(self, gradient):
        """Return the gradient of the same loss on standardized targets."""
        loss = self.settings["loss"]
        if loss == "huber":
            return gradient / np.minimum(self.scale, self.settings["loss_options"].get("delta", 1))
        if loss == "poisson":
            return gradient / (np.exp(self.shift) * self.scale)
        return gradient / self.scale if loss == "squared_error" else gradient

    def step(self, x, y, weights):
        """`weights` have mean 1 over the data set."""
        scores, tape = self.forward(x, "training")
        if self.tree:
            options = {"sample_weight": weights / len(x), "reduction": "sum"}
            loss, gradient = self.head.step(scores, y, self.head_optimizer, **options)
            loss /= weights.mean()
        else:
            loss, gradient = self.compute_loss(scores, y, weights)
            gradient = self.standardize_gradient(gradient) * weights.mean()
        gradients = {}
        self.backward(tape, gradient, gradients)
        gradients = [gradients[name] for name in self.trained]
        if limit := self.settings["clip_norm"]:
            norm = np.linalg.norm(np.concatenate(gradients, axis=None))
            gradients = [each * min(1, limit / norm) for each in gradients]
        if self.trained:
            self.optimizer.step(gradients)
        self.step_count += 1
        return loss

    def run_epoch(self, x, y, weights, batches):
        """Return the mean loss."""
        x, weights = x.astype(np.float64), weights / weights.mean()
        losses = [self.step(x[rows], y[rows], weights[rows]) for rows in batches]
        self.forward(x, "calibration")
        for name in self.arrays:
            self.arrays[name] *= 1 - 1 / len(x) if name.endswith("running_var") else 1
        return np.average(losses, weights=[weights[rows].sum() for rows in batches])
