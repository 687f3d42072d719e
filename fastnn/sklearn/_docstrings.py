"""The parts of their class docstrings that each classifier shares with its regressor."""

from fastnn._ops.docstrings import Documented, expand_docstring

FRAGMENTS = {
    "mlp_parameters": """\
hidden_layer_sizes : int or sequence of int, default (100,)
    The units of each hidden layer.
activation : str, default "relu"
    "relu", "tanh", "logistic" or "identity"; fastnn adds "gelu", "gelu_tanh", "silu",
    "leaky_relu", "elu", "selu", "softplus" and "mish".
solver : {"adam", "sgd", "lbfgs"}, default "adam"
    "lbfgs" computes each step from all rows, in float64. It ignores the parameters of batches,
    learning rates and early stopping.
alpha : float, default 0.0001
    Adds `alpha / 2 * sum(w**2)` over the weights, divided by the batch's total sample weight.
batch_size : int or "auto", default "auto"
    The rows per step. "auto" is min(200, n_samples).
learning_rate : {"constant", "invscaling", "adaptive"}, default "constant"
    The schedule of "sgd". "invscaling" is `learning_rate_init / (t_ + 1)**power_t`. "adaptive"
    divides the rate by 5 where training would stop, until the rate is at most 1e-6.
learning_rate_init : float, default 0.001
    The initial learning rate.
power_t : float, default 0.5
    The exponent of "invscaling".
max_iter : int, default 200
    The maximum number of epochs, or of L-BFGS iterations.
shuffle : bool, default True
    Whether each epoch visits the rows in a new order.
random_state : int or numpy.random.RandomState, optional
    Fixes the initial weights, the validation split, the batches and the dropout masks.
tol : float, default 1e-4
    The least improvement of the loss, or of the validation score, that counts as progress. For
    "lbfgs", the tolerance of the gradient.
verbose : bool, default False
    Whether to print each epoch's loss.
warm_start : bool, default False
    Whether `fit` continues from the present weights.
momentum : float, default 0.9
    The momentum of "sgd", in [0, 1].
nesterovs_momentum : bool, default True
    Whether "sgd" uses Nesterov's momentum.
early_stopping : bool, default False
    Whether to monitor the score on validation rows instead of the training loss, and to end with
    the weights that had the best score.
validation_fraction : float, default 0.1
    The fraction of the rows that early stopping holds out, unless `fit` gets `X_val`.
beta_1, beta_2 : float, default 0.9 and 0.999
    The decay rates of Adam's first and second moments, in [0, 1).
epsilon : float, default 1e-8
    Added to the denominator of Adam's step.
n_iter_no_change : int, default 10
    Training stops after more than this many consecutive epochs without progress.
max_fun : int, default 15000
    The maximum number of loss evaluations in "lbfgs".
dropout : float or sequence of float, default 0
    The drop probability after all hidden layers or after each.
batch_norm : bool, "before" or "after", default False
    Batch norm "before" the activation (also True) or "after" it.
l1 : float, default 0
    Adds `l1 * sum(abs(w))`, divided as `alpha` is.
max_norm : float, optional
    Limits the Euclidean norm of each unit's incoming weights.
precision : "bf16", optional
    Trains in float32, and rounds the products' operands where that is faster.""",
    "mlp_attributes": """\
coefs_ : list of ndarray of shape (inputs, units)
    A view of each layer's weights, with batch norm folded in. Writes change the model.
intercepts_ : list of ndarray of shape (units,)
    A view of each layer's biases, likewise.
loss_ : float
    The last training loss, with the penalties.
loss_curve_ : list of float
    The training loss of each epoch. "lbfgs" sets neither this nor the next four.
best_loss_ : float or None
    The lowest training loss, or None with `early_stopping`.
validation_scores_ : list of float or None
    Each epoch's validation score, or None without validation rows.
validation_loss_curve_ : list of float or None
    Each epoch's validation loss, without dropout and penalties.
best_validation_score_ : float or None
    The highest of `validation_scores_`.
n_iter_, t_ : int
    The epochs or iterations of the last call, and the rows trained on in all epochs.
n_layers_, n_outputs_ : int
    The number of layers, with the input and the output, and the output layer's units.
out_activation_ : str
    The name of the function that follows the output layer.
n_features_in_ : int
    The number of columns of `X`.
feature_names_in_ : ndarray of shape (n_features_in_,)
    The column names, after a fit on a table whose names are all strings.""",
    "tabular_parameters": """\
n_members : int, default 6
    The number of ensemble members. Each holds out another fold of the rows, and is a weighted
    sum of networks that range from smooth to flexible.
categorical_features : collection of str, int or bool, optional
    Columns to treat as categories whatever they hold: by name, by index, or as a mask.
time_limit : float, optional
    Seconds for `fit`. Training is shortened to fit them, so results then depend on the machine.
progress : bool, optional
    Whether to show a progress bar. By default, terminals and notebooks do.
random_state : int or numpy.random.RandomState, optional
    With an integer, results are bitwise identical on any thread count.
hidden_layer_sizes : sequence of int, optional
    The units of each hidden layer. Like the next five, it replaces the setting of all networks.
epochs, learning_rate, dropout, weight_decay : float, optional
    The passes over the rows, AdamW's peak learning rate, the drop probability and AdamW's decay.
batch_size : int, optional
    The rows per step. By default, it and `epochs` follow from the number of rows.""",
    "tabular_attributes": """\
history_ : list of dict
    Per network, lists of "epoch", "loss" and "validation_loss".
column_types_ : dict
    By column name or index: "number", "date", "duration", "category" or "ignored".
n_features_in_ : int
    The number of columns of `X`.
feature_names_in_ : ndarray of shape (n_features_in_,)
    The column names, after a fit on a table.""",
    "parameter_errors": """\
Raises
------
TypeError, ValueError
    In `fit`, if a parameter has the wrong type or is out of range.""",
}


def fill_docstring(documented: Documented) -> Documented:
    """Decorator that expands the docstring, if the interpreter kept one."""
    documented.__doc__ = documented.__doc__ and expand_docstring(documented.__doc__, **FRAGMENTS)
    return documented
