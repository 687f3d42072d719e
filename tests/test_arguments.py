"""What every function accepts and refuses, tried on each of its array arguments."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from helpers import assert_same, draw_exact_values

import fastnn
from fastnn import reference

ROWS, COLS = 6, 4
MATRIX, VECTOR = (ROWS, COLS), (COLS,)
DROPOUT = {"drop_prob": 0.5, "seed": 1}
LINEAR = {"x": MATRIX, "w": (COLS, COLS), "b": VECTOR}
NORM = {"x": MATRIX, "gamma": VECTOR, "beta": VECTOR}
LOSS = {"scores": MATRIX, "labels": (ROWS,), "sample_weight": (ROWS,), "class_weight": VECTOR}
RUNNING = {"running_mean": VECTOR, "running_var": VECTOR}
# Each function's arrays, by shape, and its other arguments.
SIGNATURES = {
    "linear": (LINEAR, {}),
    "linear_relu_dropout": (LINEAR, DROPOUT),
    "dropout": ({"x": MATRIX}, DROPOUT),
    "batch_norm": (NORM, {}),
    "batch_norm_relu_dropout": (NORM | RUNNING, DROPOUT | {"training": False}),
    "layer_norm": (NORM, {}),
    "softmax": ({"scores": MATRIX}, {}),
    "softmax_cross_entropy": (LOSS, {}),
    "hinge_loss": (LOSS, {}),
}
LAYERS = [name for name in SIGNATURES if f"{name}_backward" in reference.__all__]
LOSSES = ["softmax_cross_entropy", "hinge_loss"]
ARRAYS = [(name, key) for name, (shapes, _) in SIGNATURES.items() for key in shapes]
ARRAYS += [(name, "dy") for name in LAYERS]

each_function = pytest.mark.parametrize("name", SIGNATURES)
each_layer = pytest.mark.parametrize("name", LAYERS)
each_array = pytest.mark.parametrize(("name", "key"), ARRAYS)


@pytest.fixture(params=[fastnn, reference], ids=["native", "reference"])
def library(request):
    """Arguments are handled in Python, so one instruction set is enough."""
    return request.param


def make_valid_arguments(name, dtype=np.float32):
    """Whole numbers from 0 to 2, which suit every argument and every dtype."""
    shapes, options = SIGNATURES[name]
    arrays = {
        key: abs(draw_exact_values(shape, dtype, seed)).round()
        for seed, (key, shape) in enumerate(shapes.items())
    }
    if "labels" in arrays:
        arrays["labels"] = arrays["labels"].astype(np.int64)
    return arrays | options


def run_forward(library, name, **changes):
    return getattr(library, name)(**make_valid_arguments(name) | changes)


def get_output(name, result):
    """The part of a result that `out` takes."""
    return result if name == "softmax" else result[name in LOSSES]


def bind_backward(library, name, dtype=np.float32):
    _, cache = getattr(library, name)(**make_valid_arguments(name, dtype))
    return partial(getattr(library, f"{name}_backward"), cache=cache)


def make_argument(name, key, dtype=np.float32):
    return (
        abs(draw_exact_values(MATRIX, dtype, 9)).round()
        if key == "dy"
        else make_valid_arguments(name, dtype)[key]
    )


def run_both_passes(library, name, dtype=np.float32, **changes):
    """All that the function and its backward return."""
    dy = changes.pop("dy", make_argument(name, "dy", dtype))
    result = getattr(library, name)(**make_valid_arguments(name, dtype) | changes)
    if name not in LAYERS:
        return result
    return result[0], getattr(library, f"{name}_backward")(dy, result[1])


def make_strided(array):
    return np.repeat(array, 2, axis=-1)[..., ::2]


def make_read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def make_unaligned(array):
    return np.ndarray(array.shape, array.dtype, bytearray(b"\0" + array.tobytes()), offset=1)


def make_table(array):
    return (pd.DataFrame if array.ndim == 2 else pd.Series)(array)


WRITABLE_LAYOUTS = {
    "plain": np.copy,
    "strided": make_strided,
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "fortran": np.asfortranarray,
    "unaligned": make_unaligned,
}
LAYOUTS = WRITABLE_LAYOUTS | {
    "broadcast": lambda array: np.broadcast_to(array[:1], array.shape),
    "read_only": make_read_only,
    "big_endian": lambda array: array.astype(array.dtype.newbyteorder(">")),
    "list": np.ndarray.tolist,
    "pandas": make_table,
    "pandas_nullable": lambda array: make_table(array).astype("Float64"),
    "object": lambda array: array.astype(object),
    "int64": lambda array: array.astype(np.int64),
    "uint8": lambda array: array.astype(np.uint8),
    "bool": lambda array: array.astype(bool),
    "float16": lambda array: array.astype(np.float16),
}


@each_array
def test_any_layout_matches_a_contiguous_copy(library, name, key, tmp_path):
    array = make_argument(name, key, np.float64)
    np.save(tmp_path / "array.npy", array)
    values = [layout(array) for layout in LAYOUTS.values()]
    for value in [*values, np.load(tmp_path / "array.npy", mmap_mode="r")]:
        clean = np.array(value, array.dtype, order="C")
        if np.asarray(value).dtype == np.float16:
            clean = clean.astype(np.float32)
        actual, expected = (
            run_both_passes(library, name, np.float64, **{key: v}) for v in (value, clean)
        )
        assert_same(actual, expected)
        assert_same(np.asarray(value, clean.dtype), clean)


@each_function
@pytest.mark.parametrize(
    ("given", "expected"),
    [("f4", "f4"), (">f4", "f4"), ("f2", "f4"), ("f8", "f8"), ("i2", "f8"), ("?", "f8")],
)
def test_result_dtype(library, name, given, expected):
    arrays = {key: make_valid_arguments(name)[key].astype(given) for key in SIGNATURES[name][0]}
    result = get_output(name, run_forward(library, name, **arrays))
    clean = {key: array.astype(expected) for key, array in arrays.items()}
    assert result.dtype == expected
    assert_same(result, get_output(name, run_forward(library, name, **clean)))


@pytest.mark.parametrize(("name", "key"), [("linear", "b"), ("batch_norm", "gamma")])
def test_mixed_dtypes_follow_numpy(library, name, key):
    mixed = run_both_passes(library, name, **{key: make_argument(name, key, np.float64)})
    assert_same(mixed[0], run_both_passes(library, name, np.float64)[0])


@each_function
def test_no_rows(library, name):
    shapes = SIGNATURES[name][0]
    empty = {key: make_valid_arguments(name)[key][:0] for key in shapes if shapes[key][0] == ROWS}
    assert get_output(name, run_forward(library, name, **empty)).shape == (0, COLS)


@each_array
def test_unsupported_arrays_raise(library, name, key):
    array = make_argument(name, key)
    for value, message in [
        (array.astype(complex), "complex128"),
        (np.full(array.shape, "1", object), "object"),
        (array.astype(str), "<U"),
        (np.ma.masked_array(array), "masked"),
        (scipy.sparse.csr_array(np.atleast_2d(array)), "sparse"),
        ([[1.0], [1.0, 2.0]], "cannot be made into an array"),
    ]:
        if message == "sparse" and key == "x" and name.startswith("linear"):
            continue
        with pytest.raises((TypeError, ValueError), match=f"^{key} .*{message}"):
            run_both_passes(library, name, **{key: value})


@pytest.mark.parametrize(("name", "key"), [pair for pair in ARRAYS if pair != ("dropout", "x")])
def test_wrong_shapes_are_named(library, name, key):
    shapes = [()] if key in ("x", "scores") else [(), (7,), (7, COLS), (*MATRIX, 1)]
    for shape in shapes:
        with pytest.raises(ValueError, match=f"^{key} must have shape") as error:
            run_both_passes(library, name, **{key: np.zeros(shape, np.float32)})
        assert str(error.value).endswith(f"got {shape}")


BAD_SCALARS = {
    "drop_prob": ([n for n in LAYERS if "dropout" in n], [-0.1, 1.5, np.nan, "0.5", None, True]),
    "seed": ([n for n in LAYERS if "dropout" in n], [-1, 2**64, 1.5, "1"]),
    "eps": (["batch_norm", "batch_norm_relu_dropout", "layer_norm"], [0.0, -1.0, np.inf, np.nan]),
    "decay": (["batch_norm", "batch_norm_relu_dropout"], [-0.1, 1.1, np.nan]),
    "label_smoothing": (["softmax_cross_entropy"], [-0.1, 1.1, np.nan]),
    "margin": (["hinge_loss"], [-1.0, np.inf, np.nan]),
    "ignore_index": (LOSSES, [0.5, 2**63]),
    "reduction": (LOSSES, ["average", None, []]),
}


@pytest.mark.parametrize("key", BAD_SCALARS)
def test_bad_scalars_are_named_with_their_value(library, key):
    names, values = BAD_SCALARS[key]
    for name in names:
        for value in values:
            with pytest.raises((TypeError, ValueError), match=f"^{key} must be") as error:
                run_forward(library, name, **{key: value})
            assert str(error.value).endswith(f"got {value!r}")


def test_numpy_scalars_are_numbers(library):
    options = {"drop_prob": np.float32(0.5), "seed": np.uint64(1)}
    assert_same(run_both_passes(library, "dropout", **options), run_both_passes(library, "dropout"))


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("labels", value) for value in (COLS, -1, -100, 2**32, 0.5, np.nan, 1e30)),
        *((k, v) for k in ("sample_weight", "class_weight") for v in (-1.0, np.nan, np.inf)),
    ],
)
def test_bad_labels_and_weights_are_located(isa, library, name, key, value):
    array = make_valid_arguments(name)[key].astype(type(value))
    array[3] = value
    out = np.full(MATRIX, 7, np.float32)
    with pytest.raises(ValueError) as error:
        run_forward(library, name, out=out, **{key: array})
    assert str(error.value).startswith(f"{key}[3] = {value} ")
    assert (out == 7).all()


@pytest.mark.parametrize("name", LOSSES)
def test_bad_label_in_the_last_task(isa, name):
    labels, out = np.zeros(50_000, int), np.zeros((50_000, 2))
    labels[-1] = 2
    with pytest.raises(ValueError, match=r"= 2 \(row 49999\) is out of range for 2 classes"):
        getattr(fastnn, name)(out + 1, labels, out=out)
    assert not out.any()


@pytest.mark.parametrize("value", [-0.25, np.nan, np.inf, 0.5])
def test_soft_labels_must_be_probabilities(isa, library, value):
    labels = np.full(MATRIX, 0.25, np.float32)
    labels[2, 1] = value
    with pytest.raises(ValueError, match=r"^labels.*row 2"):
        run_forward(library, "softmax_cross_entropy", labels=labels)


def test_hinge_takes_no_probabilities(library):
    with pytest.raises(ValueError, match=r"^labels must have shape \(6,\)"):
        run_forward(library, "hinge_loss", labels=np.full(MATRIX, 0.25))


@each_function
@pytest.mark.parametrize("layout", WRITABLE_LAYOUTS)
def test_out_is_filled_and_returned(library, name, layout):
    out = WRITABLE_LAYOUTS[layout](np.full(MATRIX, np.nan, np.float32))
    assert get_output(name, run_forward(library, name, out=out)) is out
    assert_same(out, get_output(name, run_forward(library, name)))


@each_layer
@pytest.mark.parametrize("layout", WRITABLE_LAYOUTS)
def test_backward_fills_out(library, name, layout):
    call = partial(bind_backward(library, name), make_argument(name, "dy"))
    expected = call()
    if name == "dropout":
        out = WRITABLE_LAYOUTS[layout](expected * np.nan)
        assert call(out=out) is out
    else:
        out = tuple(WRITABLE_LAYOUTS[layout](array * np.nan) for array in expected)
        assert all(result is array for result, array in zip(call(out=out), out, strict=True))
        assert_same(call(out=(None, out[1], None)), expected)
    assert_same(out, expected)


def make_unwritable_outputs(shape):
    """Arrays of sevens that cannot take a float32 result, each with the message to expect."""
    sevens = np.full(shape, 7, np.float32)
    return [
        (sevens[1:], "shape"),
        (sevens.astype(np.float64), "dtype"),
        (sevens.astype(">f4"), "dtype"),
        (make_read_only(sevens), "read-only"),
        (sevens.tolist(), "NumPy array"),
        (np.ma.masked_array(sevens), "NumPy array"),
        (np.lib.stride_tricks.as_strided(sevens, strides=[0] * len(shape)), "share memory"),
    ]


@each_function
def test_unwritable_out(library, name):
    for out, message in make_unwritable_outputs(MATRIX):
        with pytest.raises((TypeError, ValueError), match=f"^out .*{message}"):
            run_forward(library, name, out=out)
        assert np.equal(out, 7).all()


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "dropout"])
def test_one_unwritable_gradient_stops_all_writing(library, name):
    call = partial(bind_backward(library, name), make_argument(name, "dy"))
    first, second, _ = (np.full_like(array, 7) for array in call())
    for third, message in [*make_unwritable_outputs(VECTOR), (first[0], "overlaps out's dx")]:
        with pytest.raises((TypeError, ValueError), match=f"^out's d.* .*{message}"):
            call(out=(first, second, third))
    with pytest.raises(TypeError, match=r"^out must be a tuple \(dx, "):
        call(out=first)
    assert (first == 7).all() and (second == 7).all()


def test_out_for_a_gradient_that_is_not_computed(library):
    out = np.empty(MATRIX, np.float32)
    with pytest.raises(ValueError, match=r"^out has an array for dx"):
        bind_backward(library, "linear")(out + 0, need_dx=False, out=(out, None, None))
    with pytest.raises(ValueError, match=r"^out .*need_grad=False"):
        run_forward(library, "hinge_loss", need_grad=False, out=out)


@each_function
@pytest.mark.parametrize("shift", [0, 1])
def test_out_overlaps_the_input(library, name, shift):
    key = next(iter(SIGNATURES[name][0]))
    memory = np.pad(make_valid_arguments(name)[key], [(0, 1), (0, 0)])
    call = partial(run_forward, library, name, out=memory[shift:][:ROWS], **{key: memory[:ROWS]})
    if shift == 0 and name in ("dropout", "softmax", *LOSSES):
        assert_same(get_output(name, call()), get_output(name, run_forward(library, name)))
    else:
        with pytest.raises(ValueError, match=f"^out overlaps {key}"):
            call()
        assert_same(memory[:ROWS], make_valid_arguments(name)[key])


@each_layer
def test_dx_overlaps_dy(library, name):
    call, dy = bind_backward(library, name), make_argument(name, "dy")
    out = dy if name == "dropout" else (dy, None, None)
    expected = call(dy)
    if name.startswith("linear"):
        with pytest.raises(ValueError, match=r"^out's dx overlaps dy"):
            call(dy, out=out)
    else:
        assert_same(call(dy, out=out), expected)


@pytest.mark.parametrize("key", RUNNING)
def test_unwritable_running_statistic(library, key):
    running = {name: np.full(VECTOR, 7, np.float32) for name in RUNNING}
    gamma, out = np.full(VECTOR, 7, np.float32), np.full(MATRIX, 7, np.float32)
    for value, message in [
        *make_unwritable_outputs(VECTOR),
        (gamma, "overlaps gamma"),
        (None, "together"),
    ]:
        with pytest.raises((TypeError, ValueError), match=f"{key} .*{message}"):
            run_forward(library, "batch_norm", gamma=gamma, out=out, **running | {key: value})
    assert all((array == 7).all() for array in (gamma, out, *running.values()))


@pytest.mark.parametrize("layout", WRITABLE_LAYOUTS)
def test_running_statistics_update_in_any_layout(library, layout):
    expected = {key: np.arange(COLS, dtype=np.float32) for key in RUNNING}
    running = {key: WRITABLE_LAYOUTS[layout](array.copy()) for key, array in expected.items()}
    run_forward(library, "batch_norm", **expected)
    run_forward(library, "batch_norm", **running)
    assert_same(list(running.values()), list(expected.values()))


def test_running_statistics_must_be_separate(library):
    with pytest.raises(ValueError, match=r"^running_var overlaps running_mean"):
        run_forward(library, "batch_norm", **dict.fromkeys(RUNNING, np.ones(VECTOR, np.float32)))


def test_running_statistics_must_not_overlap_a_transposed_x(library):
    memory, (gamma, beta, var) = np.arange(48.0), np.ones((3, 6))
    with pytest.raises(ValueError, match=r"^running_mean overlaps x"):
        library.batch_norm(
            memory.reshape(6, 8).T, gamma, beta, running_mean=memory[:6], running_var=var
        )


def test_inference_needs_running_statistics(library):
    with pytest.raises(ValueError, match=r"^running_mean and running_var are needed"):
        run_forward(library, "batch_norm", training=False)


@each_layer
def test_cache_of_another_function(library, name):
    others = [run_forward(library, other)[1] for other in LAYERS if other != name]
    for cache in [None, (), run_forward(library, name), *others]:
        with pytest.raises(TypeError, match=f"^cache must be the one that {name} returned"):
            bind_backward(library, name)(make_argument(name, "dy"), cache=cache)


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "dropout"])
def test_cached_array_resized_after_forward(library, name):
    x = make_valid_arguments(name)["x"]
    y, cache = run_forward(library, name, x=x)
    x.resize((2, 2), refcheck=False)
    with pytest.raises(ValueError, match=r"^cache holds an array that was reshaped"):
        getattr(library, f"{name}_backward")(y, cache)
