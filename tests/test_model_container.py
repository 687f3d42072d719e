"""The container of model files: integrity, limits and atomic replacement."""

import gzip
import io
import json
import os
import signal
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from fresh_python import get_python_output, linux_only, posix_only, run_python
from numpy.testing import assert_array_equal

from fastnn._io import container
from fastnn._io.atomic import open_atomic
from fastnn._io.container import read_model_file, write_model_file
from fastnn._io.tensor_stream import validate_shape

TENSORS = {
    "bytes": np.arange(3, dtype=np.int8),
    "fortran": np.asfortranarray(np.arange(6.0).reshape(2, 3)),
    "big_endian": np.arange(4, dtype=">f4")[::-1],
    "scalar": np.array(7),
    "empty": np.empty((0, 2), np.float32),
    "flags": np.array([True, False]),
}
DESCRIPTION = {"text": 'é"\ud800', "number": 2**70}
IS_ROOT = os.name == "posix" and os.geteuid() == 0


def save(file, tensors=TENSORS):
    write_model_file(file, "Network", DESCRIPTION, tensors)
    return file


def load(file):
    return read_model_file(file, "Network", lambda content: content)


def encode_file(header, data=b""):
    text = json.dumps(header, separators=(",", ":")).encode()
    return len(text).to_bytes(8, "little") + text + data


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def test_round_trip_agrees_with_safetensors(path):
    content = load(save(path))
    assert (content.format_version, content.description) == (2, DESCRIPTION)
    assert content.tensors.keys() == TENSORS.keys()
    write_model_file(path, "Network", {}, TENSORS)
    independent = safetensors.numpy.load_file(path)
    for name, expected in TENSORS.items():
        assert_array_equal(content.tensors[name], independent[name], strict=True)
        assert_array_equal(content.tensors[name], expected)
        assert content.tensors[name].flags.writeable


def test_file_objects_hold_consecutive_models(path):
    with gzip.open(path, "wb") as file:
        save(file, {"a": np.arange(300_000)})
        save(file, {"b": np.ones(2)})
    with gzip.open(path) as file:
        assert_array_equal(load(file).tensors["a"], np.arange(300_000))
        assert list(load(file).tensors) == ["b"]
    with pytest.raises(TypeError, match="binary file object"):
        save(io.StringIO())


def test_every_bit_flip_and_truncation_is_detected():
    data = save(io.BytesIO()).getvalue()
    for index in range(len(data)):
        for bit in range(8):
            corrupt = bytearray(data)
            corrupt[index] ^= 1 << bit
            with pytest.raises(ValueError, match="cannot be loaded"):
                load(io.BytesIO(corrupt))
        with pytest.raises(ValueError, match="truncated"):
            load(io.BytesIO(data[:index]))


@pytest.mark.parametrize(("version", "message"), [(b"1", "checksum"), (b"3", "upgrade")])
def test_changed_version_is_refused(version, message):
    data = save(io.BytesIO()).getvalue().replace(b'format":"2', b'format":"' + version)
    with pytest.raises(ValueError, match=message):
        load(io.BytesIO(data))


def test_errors_name_the_file_and_the_cause(path):
    save(path)
    with pytest.raises(ValueError, match=r"model\.safetensors.*use Network\.load"):
        read_model_file(path, "CompiledModel", id)
    with pytest.raises(ValueError, match="lacks 'weight'"):
        read_model_file(path, "Network", lambda file: file.pop_tensor("weight", (), "f4"))
    with pytest.raises(ValueError, match=r"must be float64 \(None, 4\), got float64 \(2, 3\)"):
        read_model_file(path, "Network", lambda file: file.pop_tensor("fortran", (None, 4), "f8"))
    path.write_bytes(path.read_bytes() + b"\0")
    with pytest.raises(ValueError, match="after its last tensor"):
        load(path)


def test_format1_opens_also_with_an_oversized_header(monkeypatch):
    monkeypatch.setattr(container, "MAX_HEADER_SIZE", 100)
    monkeypatch.setattr(container, "MAX_DESCRIPTION_SIZE", 100)
    path = Path(__file__).parent / "models" / "format1_classifier.safetensors"
    content = load(path)
    assert content.format_version == 1
    for name, expected in safetensors.numpy.load_file(path).items():
        assert_array_equal(content.tensors[name], expected, strict=True)


@pytest.mark.parametrize("limit", ["MAX_HEADER_SIZE", "MAX_DESCRIPTION_SIZE", "MAX_TENSOR_COUNT"])
def test_limits_apply_to_save_and_load(path, monkeypatch, limit):
    data = save(path).read_bytes()
    monkeypatch.setattr(container, limit, 5)
    for operation in (save, load):
        with pytest.raises(ValueError, match="above the limit of 5"):
            operation(path)
    assert path.read_bytes() == data


def test_stated_size_is_not_allocated(path):
    entry = {"dtype": "U8", "shape": [2**47], "data_offsets": [0, 2**47]}
    path.write_bytes(encode_file({"__metadata__": {"fastnn_format": "1"}, "a": entry}, b"1234"))
    for file in (path, io.BytesIO(path.read_bytes())):
        with pytest.raises(ValueError, match="truncated"):
            load(file)


@pytest.mark.parametrize("shape", [[2**62] * 100_000, [2**30] * 2, [0], [True], "12"], ids=len)
def test_invalid_shape_is_refused(shape):
    with pytest.raises(ValueError, match="row_shape must be a list of at most 32 sizes"):
        validate_shape("row_shape", shape)


def test_failed_save_keeps_the_file(path):
    data = save(path).read_bytes()
    with pytest.raises(KeyboardInterrupt), open_atomic(str(path)) as file:
        file.write(b"partial")
        raise KeyboardInterrupt
    assert path.read_bytes() == data
    assert os.listdir(path.parent) == [path.name]
    with pytest.raises(FileNotFoundError, match="absent"):
        save(path.parent / "absent" / "model")


def test_concurrent_saves_do_not_remove_each_other(path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(save, [path.with_name(str(index)) for index in range(40)]))
    assert len([load(file) for file in path.parent.iterdir()]) == 40


@posix_only
def test_symbolic_link_and_mode_are_kept(path):
    save(path, {}).chmod(0o640)
    link = path.with_name("link")
    link.symlink_to(path)
    save(link)
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert load(path).tensors.keys() == TENSORS.keys()


@posix_only
def test_fifo_is_written_through(path):
    os.mkfifo(path)
    with ThreadPoolExecutor(1) as pool:
        content = pool.submit(load, path)
        save(path)
    assert content.result().description == DESCRIPTION
    assert path.is_fifo()
    assert os.listdir(path.parent) == [path.name]


@posix_only
def test_read_only_file_is_treated_as_by_open(path):
    save(path, {}).chmod(0o444)
    if os.access(path, os.W_OK):
        assert load(save(path)).tensors
    else:
        with pytest.raises(PermissionError, match=path.name):
            save(path)
        assert not load(path).tensors
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.skipif(not IS_ROOT, reason="changes a file's owner")
@pytest.mark.parametrize("can_change_owner", [True, False])
def test_owner_is_kept(path, monkeypatch, can_change_owner):
    def refuse_change(*arguments):
        raise PermissionError

    os.chown(save(path, {}), 12345, 12345)
    if not can_change_owner:
        monkeypatch.setattr(os, "fchown", refuse_change)
    assert load(save(path)).tensors
    assert (path.stat().st_uid, path.stat().st_gid) == (12345, 12345)
    assert os.listdir(path.parent) == [path.name]


@posix_only
def test_killed_saves_do_not_accumulate_files(path):
    code = f"""if True:
        import os, signal
        from fastnn._io.atomic import open_atomic
        with open_atomic({str(path)!r}):
            os.kill(os.getpid(), signal.SIGKILL)
    """
    for _ in range(3):
        assert run_python("-c", code).returncode == -signal.SIGKILL
        assert len(os.listdir(path.parent)) == 1
    save(path)
    assert os.listdir(path.parent) == [path.name]


@linux_only
@pytest.mark.no_sanitizer
def test_memory_cap_does_not_end_the_process(path):
    code = f"""
        import resource
        import numpy as np
        from fastnn._io.container import read_model_file, write_model_file
        weights = np.zeros((2000, 4000)).T
        with open("/proc/self/statm") as file:
            limit = int(file.read().split()[0]) * resource.getpagesize() + 20_000_000
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        write_model_file({str(path)!r}, "Network", {{}}, {{"weights": weights}})
        try:
            read_model_file({str(path)!r}, "Network", id)
        except MemoryError:
            print("MemoryError")
    """
    assert get_python_output(code) == "MemoryError"
    assert path.stat().st_size > 64e6
