"""The public class."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

from fastnn._data.columns import count_rows
from fastnn._inference.head import (
    compute_predictions,
    compute_probabilities,
    compute_scores,
    has_probabilities,
)
from fastnn._network import prediction
from fastnn._network.batches import BatchSource
from fastnn._network.evaluation import Metric, Scorer, evaluate_model
from fastnn._network.fitting import Encoder, Fit, FitOptions, try_plain_partial_fit
from fastnn._network.model import NetworkModel
from fastnn._network.prediction import predict_rows, read_features
from fastnn._network.settings import FIXED_SETTINGS, Settings
from fastnn._ops.hierarchical.tree import Tree
from fastnn._ops.scalars import validate_choice, validate_integer
from fastnn._training.locks import get_fit_lock
from fastnn._training.losses import TREE_LOSS
from fastnn._training.model import SAMPLING_STREAM, derive_seed
from fastnn._training.parameters import ArrayList, assign_arrays
from fastnn._types import Array
from fastnn.preprocessing import Step

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

    from fastnn._data.dataset import ClassWeight
    from fastnn._inference.definition import ModelDefinition
    from fastnn._io.container import FileLike
    from fastnn._network.custom_loss import UserLoss
    from fastnn.layers import Layer
    from fastnn.schedules import Schedule

AnyNetwork = TypeVar("AnyNetwork", bound="Network")


class Network:
    """A dense network with a native training loop. Its sizes follow from the first fit's data.

    Parameters
    ----------
    hidden : int, sequence of int or sequence of layers, default (100,)
        The units of each hidden layer, or a list of `fastnn.layers`. The output layer is appended.
    activation : str or sequence of str, default "relu"
        A function of `fastnn.layers.Activation`, for all hidden sizes or for each.
    dropout : float or sequence of float, default 0
        The drop probability after all hidden sizes or after each.
    input_dropout : float, default 0
        The drop probability of the input.
    batch_norm : bool, "before" or "after", default False
        Batch norm for each hidden size, "before" the activation (also True) or "after" it.
    norm_decay, norm_eps : float, default 0.9 and 1e-5
        `fastnn.layers.BatchNorm`'s `decay` and `eps`.
    loss : str or callable, default "cross_entropy"
        For one class per row: "cross_entropy", "hinge", "squared_hinge", "hierarchical_softmax".
        For a yes or no per output: "sigmoid_cross_entropy", "binary_hinge",
        "squared_binary_hinge". For numbers: "squared_error", "absolute_error", "huber",
        "quantile", "poisson". A function takes `(scores, targets)` and returns the batch's mean
        loss and its gradient, of the scores' shape (rows, outputs). Its targets are class indices
        (rows,) if `y` is a vector of integers or strings, and else floats (rows, columns).
    loss_options : dict, optional
        "label_smoothing", "margin", "delta" or "quantile" (one or a list), as the loss has them.
        Losses per output also take "output_weight", one per target column, and "mask_missing",
        which skips NaN targets. A function takes "output_count".
    tree : "huffman", "balanced" or HierarchicalSoftmax.Tree, default "huffman"
        The class tree of the hierarchical softmax.
    init : str, default "auto"
        A name from `fastnn.init`. "auto" is He before a rectifier, LeCun before SELU, else Glorot.
    bias_init : float, default 0
        The initial biases.
    optimizer : {"adam", "adamw", "sgd", "rmsprop"}, default "adam"
        The class of `fastnn.optim`.
    learning_rate : float, default 0.001
        The optimizer's `lr`.
    optimizer_options : dict, optional
        The optimizer's other arguments.
    l1, l2 : float, default 0
        Penalties on the weight matrices.
    max_norm : float, optional
        Limits the length of each unit's incoming weights.
    clip_norm : float, optional
        Scales each step's gradient down to at most this norm, over all parameters.
    ema_decay : float, optional
        Predict with an exponential moving average of the weights, with this decay per step.
    preprocessing : step or sequence of steps, optional
        From `fastnn.preprocessing`. They are copied, and unfitted ones are fitted on the first
        training rows.
    dtype : {"float32", "float64"}, optional
        By default float32 if that holds the data, and else float64.
    precision : "bf16", optional
        Lets training round its products' operands, where that is faster.
    seed : int, optional
        Fixes the initial weights, the validation split, the shuffling and the dropout masks.

    Raises
    ------
    TypeError, ValueError
        If an argument has the wrong type or is out of range.

    Examples
    --------
    >>> x = np.random.default_rng(0).standard_normal((1000, 4))
    >>> network = Network((32, 32), learning_rate=0.01, seed=0).fit(x, x[:, 0] > x[:, 1])
    >>> network.predict([[2, 0, 0, 0]])
    array([ True])
    """

    __slots__ = ("__weakref__", "_model", "_settings", "_steps", "_tree")

    def __init__(
        self,
        hidden: int | Sequence[int] | Layer | Sequence[Layer] = (100,),
        *,
        activation: str | Sequence[str] = "relu",
        dropout: float | Sequence[float] = 0.0,
        input_dropout: float = 0.0,
        batch_norm: bool | Literal["before", "after"] = False,
        norm_decay: float = 0.9,
        norm_eps: float = 1e-5,
        loss: str | UserLoss = "cross_entropy",
        loss_options: Mapping[str, Any] | None = None,
        tree: str | Tree | ArrayLike = "huffman",
        init: str = "auto",
        bias_init: float = 0.0,
        optimizer: str = "adam",
        learning_rate: float = 1e-3,
        optimizer_options: Mapping[str, Any] | None = None,
        l1: float = 0.0,
        l2: float = 0.0,
        max_norm: float | None = None,
        clip_norm: float | None = None,
        ema_decay: float | None = None,
        preprocessing: Step | Sequence[Step] | None = None,
        dtype: DTypeLike | None = None,
        precision: Literal["bf16"] | None = None,
        seed: int | None = None,
    ) -> None:
        arguments = locals()
        self._settings = Settings(**{name: arguments[name] for name in Settings.__annotations__})
        self._steps, self._tree = _validate_steps(preprocessing), _validate_tree(tree)
        if self._tree != "huffman" and self._settings.loss_name != TREE_LOSS:
            raise ValueError("tree= goes with loss='hierarchical_softmax'")
        self._model: NetworkModel | None = None

    def __repr__(self) -> str:
        hidden = self._settings.hidden
        defaults, values = Settings(hidden).to_brief_dict(), self._settings.to_brief_dict()
        changes = (f", {name}={v!r}" for name, v in values.items() if v != defaults[name])
        return f"Network({hidden}{''.join(changes)})"

    def __copy__(self) -> Self:
        """A shallow copy would share the weights but not the settings."""
        return deepcopy(self)

    def fit(
        self,
        x: Any,
        y: Any = None,
        *,
        epochs: int = 10,
        batch_size: int = 128,
        shuffle: bool = True,
        sample_weight: ArrayLike | None = None,
        class_weight: ClassWeight | None = None,
        classes: Iterable[object] | None = None,
        validation: float | Iterable[Any] | None = None,
        metric: str | Scorer = "loss",
        metric_input: Literal["predictions", "probabilities"] = "predictions",
        patience: int | None = None,
        min_delta: float = 0.0,
        schedule: Schedule | None = None,
        callback: Callable[[Network, dict[str, float]], object] | None = None,
        progress: bool | None = None,
    ) -> Self:
        """Train for `epochs` more epochs, continuing from any earlier fit.

        After KeyboardInterrupt the network is usable, and the next fit on the same data first
        finishes the interrupted epoch.

        Parameters
        ----------
        x : array-like of shape (rows, ...), or a re-iterable of batches
            An array, sparse matrix, table, or h5py or zarr array. Without `y`, an object that
            yields `(x, y)` or `(x, y, sample_weight)` anew in each iteration.
        y : array-like of shape (rows, ...), optional
            Labels or numbers, as the loss takes them.
        epochs : int, default 10
            With 0, only the weights are created.
        batch_size : int, default 128
            The rows per step. A larger batch of a re-iterable is divided.
        shuffle : bool, default True
            Whether each epoch visits the rows in a new order.
        sample_weight : array-like of shape (rows,), optional
            Repeat counts. A row of weight 0 is absent.
        class_weight : "balanced", mapping by label or array-like of shape (classes,), optional
            Multiplies the rows' weights.
        classes : array-like of shape (classes,), optional
            All labels, if the first fit's `y` lacks some.
        validation : float, tuple or re-iterable, optional
            The fraction of the rows to hold out, `(x, y)`, `(x, y, sample_weight)`, or batches.
        metric : str or callable, default "loss"
            What `patience` monitors: "loss", "accuracy", "r2", "roc_auc", "average_precision",
            "brier", or a function of `(y_true, y_predicted)` for which higher is better.
        metric_input : {"predictions", "probabilities"}, default "predictions"
            The second argument of a `metric` function. Of two classes, it gets the probabilities
            of the second as a vector.
        patience : int, optional
            Stop after this many epochs without improvement, and end with the best weights.
        min_delta : float, default 0
            The improvement that resets `patience`.
        schedule : callable, optional
            From `fastnn.schedules`.
        callback : callable, optional
            `callback(network, record)` runs after each epoch, and stops the fit by returning True.
        progress : bool, optional
            Whether to show a progress bar. By default, terminals and notebooks do.

        Returns
        -------
        Network
            This network.

        Raises
        ------
        TypeError, ValueError
            If the data or an option is invalid. The epoch in progress is undone.
        FloatingPointError
            If training diverges. The epoch in progress is undone.
        RuntimeError
            If another fit of this network is running.
        """
        if not (callback is None or callable(callback)):
            raise TypeError(f"callback must be a function, got {callback!r}")
        options = FitOptions(
            *(epochs, batch_size, shuffle, class_weight, classes, validation),
            *(Metric(metric, metric_input), patience, min_delta, schedule),
            callback=callback and partial(callback, self),
            progress=progress,
            is_incremental=False,
        )
        return self._fit(options, BatchSource(x, y, sample_weight))

    def partial_fit(
        self,
        x: Any,
        y: Any,
        *,
        batch_size: int = 128,
        shuffle: bool = True,
        sample_weight: ArrayLike | None = None,
        class_weight: ClassWeight | None = None,
        classes: Iterable[object] | None = None,
    ) -> Self:
        """Train for one epoch on one piece of a larger data set.

        Preprocessing and the target's scale are estimated from the first 1,000 rows, over as many
        calls as that takes. Weights and "balanced" also count the preceding calls' rows.

        Parameters
        ----------
        x : array-like of shape (rows, ...)
        y : array-like of shape (rows, ...)
        batch_size, shuffle, sample_weight, class_weight, classes
            As in `fit`.

        Returns
        -------
        Network
            This network.

        Raises
        ------
        TypeError, ValueError, FloatingPointError, RuntimeError
            As in `fit`. The network is unchanged.
        """
        if sample_weight is None and class_weight is None:
            with get_fit_lock(self):
                model = self._model
                if model and try_plain_partial_fit(model, x, y, batch_size, shuffle, classes):
                    return self
        options = FitOptions(1, batch_size, shuffle, class_weight, classes)
        source = BatchSource(x, y, sample_weight)
        if sample_weight is not None and not any(source.map(lambda b: count_rows(b.rows))):
            return self
        return self._fit(options, source)

    def _fit(self, options: FitOptions, source: BatchSource) -> Self:
        with get_fit_lock(self):
            old_model = self._model
            fit = Fit(options, source, self._settings, old_model, self._steps)
            model = self._model = old_model or fit.create_model(self._tree)
            try:
                fit.run(model)
            except Exception:
                if not model.history.epoch_count:
                    self._model = old_model
                raise
        return self

    def predict(self, x: Any) -> Array:
        """Predict in the form that `y` had.

        Parameters
        ----------
        x : array-like of shape (rows, ...)

        Returns
        -------
        ndarray of shape (rows, ...)
            Labels, a yes or no per output, or numbers. Several quantiles add a last axis.

        Raises
        ------
        ValueError
            If the network is not fitted, or `x` has other columns or is not finite.
        FloatingPointError
            If the scores are not finite.
        """
        return predict_rows(self._model or self._get_model(), x, compute_predictions)

    def predict_proba(self, x: Any) -> Array:
        """Predict probabilities.

        Parameters
        ----------
        x : array-like of shape (rows, ...)

        Returns
        -------
        ndarray of shape (rows, classes)
            A column for each of `classes`, or for each output of a multi-label `y`.

        Raises
        ------
        ValueError, FloatingPointError
            As in `predict`, or if the loss gives no probabilities.
        """
        model = self._model or self._get_model()
        head = model.task.head
        if head.link != "logistic" and not has_probabilities(head):
            raise ValueError(f"loss {model.task.loss!r} gives no probabilities; use scores()")
        return predict_rows(model, x, compute_probabilities)

    def scores(self, x: Any) -> Array:
        """Compute the output layer's values, as the loss takes them.

        Parameters
        ----------
        x : array-like of shape (rows, ...)

        Returns
        -------
        ndarray of shape (rows, outputs)
            Log probabilities for the hierarchical softmax.

        Raises
        ------
        ValueError, FloatingPointError
            As in `predict`.
        """
        return predict_rows(self._model or self._get_model(), x, compute_scores)

    def compute_features(self, x: Any) -> Array:
        """Compute the last hidden layer's output, which the output layer reads.

        Parameters
        ----------
        x : array-like of shape (rows, ...)

        Returns
        -------
        ndarray of shape (rows, units)

        Raises
        ------
        ValueError, FloatingPointError
            As in `predict`.
        """
        model = self._get_model()
        return model.parameters.read(prediction.compute_features, model, read_features(model, x))

    def compute_input_gradient(self, x: Any, output: int | ArrayLike | None = None) -> Array:
        """Differentiate each row's score with respect to that row, through the preprocessing.

        Parameters
        ----------
        x : array-like of shape (rows, ...)
        output : int or array-like of shape (rows,) or (rows, outputs), optional
            The column of `scores`: one for all rows, one per row, or weights for a sum of the
            columns. The default is the predicted class if the classes have a column each, and
            else the sum of all columns.

        Returns
        -------
        ndarray of the shape of x

        Raises
        ------
        ValueError, FloatingPointError
            As in `predict`, or if `output` is out of range.
        """
        model = self._get_model()
        column = read_features(model, x)
        return model.parameters.read(prediction.compute_input_gradient, model, column, output)

    def sample_predictions(
        self, x: Any, sample_count: int = 32, *, seed: int | None = None
    ) -> Array:
        """Predict repeatedly with dropout on (Monte Carlo dropout).

        Parameters
        ----------
        x : array-like of shape (rows, ...)
        sample_count : int, default 32
            The number of dropout masks per row.
        seed : int, optional
            Fixes the masks. The default follows from the network's seed.

        Returns
        -------
        ndarray of shape (sample_count, rows, ...)
            Samples of `predict_proba` for a classifier, of `scores` for one without probabilities,
            and of `predict` for numbers.

        Raises
        ------
        ValueError, FloatingPointError
            As in `predict`, or if the network has no dropout.
        """
        model = self._get_model()
        count = validate_integer("sample_count", sample_count, 1)
        seed = model.seed if seed is None else validate_integer("seed", seed, 0, 2**64 - 1)
        arguments = model, read_features(model, x), count, derive_seed(seed, SAMPLING_STREAM)
        return model.parameters.read(prediction.sample_predictions, *arguments)

    def evaluate(
        self, x: Any, y: Any = None, sample_weight: ArrayLike | None = None
    ) -> dict[str, float]:
        """Measure the loss, without dropout and penalties, and the accuracy or R2.

        Parameters
        ----------
        x : array-like of shape (rows, ...), or a re-iterable of batches
        y : array-like of shape (rows, ...), optional
        sample_weight : array-like of shape (rows,), optional
            As in `fit`.

        Returns
        -------
        dict of float
            "loss", and "accuracy" or "r2".

        Raises
        ------
        ValueError, FloatingPointError
            As in `predict`, or if the targets or weights are invalid.
        """
        model = self._get_model()
        encoder = Encoder(model.settings, model.task, model.features)
        data = encoder.read(BatchSource(x, y, sample_weight))
        if not data.row_count:
            raise ValueError("x has no rows, or sample_weight is all zeros")
        return model.parameters.read(evaluate_model, model, data)

    def save(self, path: FileLike) -> None:
        """Write a safetensors file, from which training can resume exactly.

        Parameters
        ----------
        path : path or binary file object
            A path is written atomically. A custom loss function is not saved.

        Raises
        ------
        ValueError
            If the network is not fitted.
        OSError
            If the file cannot be written.
        """
        from fastnn._network.serialization import save_model

        save_model(self._get_model(), path)

    @classmethod
    def load(cls, path: FileLike) -> Self:
        """Read what `save` wrote, in this or an earlier release. No code from the file runs.

        Parameters
        ----------
        path : path or binary file object

        Returns
        -------
        Network

        Raises
        ------
        ValueError
            If the file is corrupt, inconsistent, or no network.
        OSError
            If the file cannot be read.
        """
        from fastnn._network.serialization import load_model

        return wrap_model(load_model(path), cls)

    def get_model_definition(self) -> ModelDefinition:
        """Describe the network for `fastnn.compile_model` and `fastnn.export_onnx`.

        Returns
        -------
        ModelDefinition
            The graph, a copy of the weights, the preprocessing and the labels.

        Raises
        ------
        ValueError
            If the network is not fitted.
        """
        return self._get_model().get_definition()

    def configure(self, **changes: Any) -> Self:
        """Change settings for the epochs to come.

        Parameters
        ----------
        **changes
            Arguments of the constructor, such as `learning_rate` or `dropout`.

        Returns
        -------
        Network
            This network.

        Raises
        ------
        TypeError, ValueError
            If a setting is unknown or invalid, or shapes the weights of a fitted network.
        """
        if self._model and (fixed := changes.keys() & FIXED_SETTINGS):
            raise ValueError(f"{', '.join(sorted(fixed))} cannot change after the first fit")
        values = self._settings.to_brief_dict()
        if unknown := changes.keys() - values.keys():
            raise TypeError(f"{min(unknown)} is no setting; those are {', '.join(values)}")
        settings = Settings(**values | changes)
        if self._model:
            self._model.configure(settings)
        self._settings = settings
        return self

    @property
    def settings(self) -> dict[str, Any]:
        """The constructor's arguments, apart from `preprocessing` and `tree`."""
        return self._settings.to_dict()

    @property
    def history(self) -> dict[str, list[float]]:
        """A value per epoch for "loss", "learning_rate", "validation_loss" and so on."""
        return self._model.history.get_table() if self._model else {"loss": []}

    @property
    def classes(self) -> Array | None:
        """The sorted labels, or None if `y` was numbers or multi-label."""
        labels = self._get_model().task.labels
        return None if labels is None else labels.classes.copy()

    @property
    def preprocessing(self) -> tuple[Step, ...]:
        """The preprocessing steps, fitted once the network is."""
        return self._model.features.steps if self._model else self._steps

    @property
    def parameters(self) -> Mapping[str, Array]:
        """A view of every array, by name. Writing to one changes the network."""
        store = self._get_model().parameters
        return MappingProxyType({name: store.create_view(name) for name in store.public})

    @property
    def weights(self) -> list[Array]:
        """A view of each layer's (inputs, units) array. Write to them, or assign new ones."""
        model = self._get_model()
        return ArrayList(model.parameters, model.get_parameter_names(".weight"))

    @weights.setter
    def weights(self, arrays: Sequence[Array]) -> None:
        model = self._get_model()
        assign_arrays(model.parameters, model.get_parameter_names(".weight"), arrays)

    @property
    def biases(self) -> list[Array]:
        """A view of each layer's (units,) bias. Write to them, or assign new ones."""
        model = self._get_model()
        return ArrayList(model.parameters, model.get_parameter_names(".bias"))

    @biases.setter
    def biases(self, arrays: Sequence[Array]) -> None:
        model = self._get_model()
        assign_arrays(model.parameters, model.get_parameter_names(".bias"), arrays)

    def _get_model(self) -> NetworkModel:
        if self._model is None:
            raise ValueError("the network has no weights yet: call fit, if only with epochs=0")
        return self._model


def wrap_model(model: NetworkModel, network_type: type[AnyNetwork]) -> AnyNetwork:
    """Return a network that owns `model`."""
    network = network_type.__new__(network_type)
    network._model, network._settings = model, model.settings
    network._steps, network._tree = (), model.loss.tree or "huffman"
    return network


def _validate_steps(preprocessing: object) -> tuple[Step, ...]:
    if preprocessing is None:
        return ()
    steps = tuple(preprocessing) if isinstance(preprocessing, (list, tuple)) else (preprocessing,)
    for step in steps:
        if not isinstance(step, Step):
            raise TypeError(
                f"preprocessing takes steps like fastnn.preprocessing.Standardize(), got {step!r}"
            )
    return steps


def _validate_tree(tree: str | Tree | ArrayLike) -> Tree | str:
    if isinstance(tree, str):
        return validate_choice("tree, unless it is one,", tree, ("huffman", "balanced"))
    return tree if isinstance(tree, Tree) else Tree(tree)
