"""Saving and loading."""

import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from fresh_python import posix_only
from helpers import assert_same
from network_data import assert_same_arrays, assert_same_networks, make_problem
from safetensors.numpy import save_file

from fastnn import Network, schedules
from fastnn._io.container import read_model_file, write_model_file
from fastnn._training.losses import LOSSES
from fastnn.preprocessing import PCA, Center, MaxAbs, Standardize

MODELS = Path(__file__).parent / "models"
X, Y = make_problem()
LONG_LABELS = [0] * 100_000 + ["a" * 100_000]


def make_network(**settings):
    steps = [Center(), MaxAbs(), Standardize(), PCA(5, whiten=True)]
    return Network((6, 5), batch_norm=True, dropout=0.2, preprocessing=steps, seed=1, **settings)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "model.safetensors"
    make_network().fit(X, Y, epochs=1).save(path)
    return path


@pytest.mark.parametrize(
    "settings",
    [
        *({"loss": loss} for loss in LOSSES),
        {"optimizer": "sgd"},
        {"optimizer": "sgd", "optimizer_options": {"momentum": 0.9}, "max_norm": 1},
        {"optimizer": "rmsprop", "dtype": np.float64},
        {"optimizer": "adamw", "optimizer_options": {"betas": (0.8, 0.9)}},
    ],
    ids=str,
)
def test_resumed_training_equals_uninterrupted(tmp_path, settings):
    x, y = make_problem(settings.get("loss", "hinge"))
    options = {"batch_size": 16, "validation": 0.2, "schedule": schedules.cosine(5)}
    make_network(**settings).fit(x, y, epochs=2, **options).save(tmp_path / "half")
    resumed = Network.load(tmp_path / "half").fit(x, y, epochs=3, **options)
    whole = make_network(**settings).fit(x, y, epochs=5, **options)
    assert_same_networks(resumed, whole)
    assert_same(resumed.predict(x), whole.predict(x))
    assert resumed.settings == whole.settings


def test_a_checkpoint_stores_the_best_epoch(tmp_path):
    def save_checkpoint(network, record):
        network.save(tmp_path / str(len(network.history["loss"])))

    options = {"epochs": 500, "validation": 0.3, "patience": 5}
    whole = make_network(learning_rate=0.05).fit(X, Y, callback=save_checkpoint, **options)
    late = Network.load(tmp_path / str(len(whole.history["loss"]) - 2))
    assert_same_networks(late.fit(X, Y, **options), whole)


@pytest.mark.parametrize("file", sorted(MODELS.glob("*.safetensors")), ids=lambda file: file.stem)
def test_files_of_every_format_version_open(file):
    """Do not regenerate these files: they represent users' files from earlier releases."""
    expected = json.loads(file.with_suffix(".json").read_text())
    x, y = np.array(expected["x"]), np.array(expected["y"])
    loaded = Network.load(file)
    assert loaded.history["loss"] == expected["losses"][:-1]
    assert loaded.evaluate(x, y)["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    content = read_model_file(file, "Network", lambda content: content)
    moments = {n: a for n, a in content.tensors.items() if n.startswith(("first.", "second."))}
    assert_same_arrays(loaded._model.moments, moments)

    loaded.fit(x, y, epochs=1, batch_size=8, **expected.get("options", {}))
    # Format 1's writer drew other dropout masks, and did not recalibrate batch norm.
    graph, is_format1 = loaded._model.graph, content.format_version == 1
    if is_format1 and graph.stream_count:
        assert len(loaded.history["loss"]) == len(expected["losses"])
        return
    assert loaded.history["loss"][-1] == pytest.approx(expected["losses"][-1], rel=1e-4)
    if not (is_format1 and loaded.settings["batch_norm"]):
        assert loaded.evaluate(x, y)["loss"] == pytest.approx(expected["next_loss"], rel=1e-4)


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match=r"No space.*model.safetensors"):
        Network(3).fit(X, Y).save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@posix_only
def test_saving_keeps_links_and_permissions(path):
    link = path.with_name("latest")
    link.symlink_to(path)
    path.chmod(0o600)
    Network(3).fit(X, Y).save(link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    assert Network.load(path).settings["hidden"] == (3,)


def test_other_files_are_refused(path):
    content = path.read_bytes()
    for other in (
        b"",
        pickle.dumps(make_network()),
        content[:-1],
        content[:100],
        b"\xff" * 8 + content,
    ):
        path.write_bytes(other)
        with pytest.raises(
            ValueError, match=r"model.safetensors cannot be loaded.*(truncated|not a safetensors)"
        ):
            Network.load(path)
    save_file({"weight": X}, path)
    with pytest.raises(ValueError, match="did not write it"):
        Network.load(path)
    with pytest.raises(FileNotFoundError, match="missing"):
        Network.load(path.with_name("missing"))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda d, t: d["settings"].update(hidden=[10**5] * 2), "dense0.weight"),
        (lambda d, t: d["settings"].update(loss="huber", loss_options={}), "classes"),
        (lambda d, t: d["settings"].update(command="ls"), "command"),
        (lambda d, t: d["settings"].update(activation="tanh"), "graph does not match"),
        (lambda d, t: d["settings"].update(hidden=[{"type": "os.system"}]), "layer type"),
        (lambda d, t: d["graph"]["nodes"].pop(0), "undefined"),
        (lambda d, t: d.update(row_shape=[8]), "preprocessing step 0"),
        (lambda d, t: d.update(row_shape=[2] * 100_000), "row_shape"),
        (lambda d, t: d.update(preprocessing=[{}] * 100_000), "preprocessing steps"),
        (lambda d, t: d.update(feature_names=["a"]), "feature_names must have 7"),
        (lambda d, t: d.update(dtype="float64"), "must be float64"),
        (lambda d, t: d["task"]["classes"].update(values=[0, 1]), "dense2.weight"),
        (lambda d, t: d["task"]["classes"].update(values=[0, 0, 1]), "distinct"),
        (lambda d, t: d["task"]["classes"].update(type="str", values=LONG_LABELS), "values"),
        (lambda d, t: d["task"].update(target_shape=[2**31] * 100_000), "target_shape"),
        (lambda d, t: d["counters"].update(steps=-1), "steps"),
        (lambda d, t: d.pop("history"), "lacks 'history'"),
        (lambda d, t: d["history"].append("other"), "history"),
        (lambda d, t: t.pop("norm1.beta"), "lacks 'norm1.beta'"),
        (lambda d, t: t.pop("second.dense0.weight"), "lacks 'second"),
        (lambda d, t: t.update(extra=X), "extra"),
        (lambda d, t: t.update({"first.dense2.bias": X}), "first.dense2.bias"),
    ],
)
def test_inconsistent_files_are_refused(path, edit, message):
    content = read_model_file(path, "Network", lambda content: content)
    edit(content.description, content.tensors)
    write_model_file(path, "Network", content.description, content.tensors)
    with pytest.raises(ValueError, match=f"cannot be loaded.*{message}"):
        Network.load(path)
