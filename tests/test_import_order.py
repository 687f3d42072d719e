"""fastnn beside libraries that bring an OpenMP runtime of their own, whichever loads first."""

from importlib.util import find_spec

import pytest
from fresh_python import get_python_output

# Each is large enough to use the library's threads, and prints 512.
WORK = {
    "fastnn": """
        import fastnn
        fastnn.set_num_threads(3)
        print(int(fastnn.linear(square, square)[0].min()))
    """,
    "sklearn": """
        from sklearn.cluster import KMeans
        print(round(KMeans(1, n_init=1).fit(square).cluster_centers_.sum()))
    """,
    "torch": """
        import torch
        print(int(torch.from_numpy(square).relu().sum(0).min()))
    """,
}
START = """
        import numpy
        square = numpy.ones((512, 512), "float32")
"""


@pytest.mark.parametrize("fastnn_first", [True, False], ids=["fastnn first", "fastnn second"])
@pytest.mark.parametrize("other", ["sklearn", "torch"])
def test_both_libraries_work(other, fastnn_first):
    if not find_spec(other):
        pytest.skip(f"needs {other}")
    turns = 2 * (["fastnn", other] if fastnn_first else [other, "fastnn"])
    code = START + "".join(WORK[library] for library in turns)
    assert get_python_output(code, timeout=300).split() == ["512"] * len(turns)
