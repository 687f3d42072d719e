"""`help()` on a public name gives its parameters, results and errors in numpydoc form."""

import inspect
import re
from importlib import import_module
from importlib.util import find_spec

import pytest

from fastnn import reference

MODULE_NAMES = [
    "fastnn",
    *(f"fastnn.{name}" for name in ("layers", "optim", "init", "schedules", "preprocessing")),
    *["fastnn.sklearn"] * bool(find_spec("sklearn")),
    *["fastnn.torch", "fastnn.torch.optim"] * bool(find_spec("torch")),
]
# Files that the wheel lacks, unexpanded fragments, and stray line continuations.
FORBIDDEN_TEXT = re.compile(
    r"\b(docs|src|tests|bench|examples|tools)/|\.(md|pxi)\b|README|\$\w+|\\$", re.M
)
NAMES_WITHOUT_ERRORS = (".get_params", ".zero_grad", "_NativeOptimizer.step")


def iterate_public_objects(name, value):
    """Yield `value`, and the public members that a class has from fastnn."""
    yield name, value
    for owner in value.__mro__ if inspect.isclass(value) else ():
        if not owner.__module__.startswith("fastnn"):
            continue
        for member_name, member in vars(owner).items():
            is_public = member_name == "__call__" or not member_name.startswith("_")
            if is_public and inspect.getattr_static(value, member_name) is member:
                member = getattr(value, member_name)
                if isinstance(member, property) or is_from_fastnn(member):
                    yield from iterate_public_objects(f"{name}.{member_name}", member)


def is_from_fastnn(value):
    return callable(value) and getattr(value, "__module__", "").startswith("fastnn")


def find_public_objects():
    names = {}
    for module in map(import_module, MODULE_NAMES):
        for name in module.__all__:
            if callable(value := getattr(module, name)):
                for path, member in iterate_public_objects(f"{module.__name__}.{name}", value):
                    names.setdefault(member, path)
    return [pytest.param(value, id=path) for value, path in names.items()]


def parse_sections(docstring):
    """Return each section's entries, which map an unindented line to its description."""
    _, *parts = re.split(r"^(\w[\w ]*)\n-{3,}\n", docstring, flags=re.M)
    return {
        title: dict(re.findall(r"^(\S.*)\n?((?: .*\n?)*)", body, re.M))
        for title, body in zip(parts[::2], parts[1::2], strict=True)
    }


def find_entry_problems(entries):
    """An entry states its type, with a shape if it is an array, or refers to another name's."""
    for entry, description in entries.items():
        if description.lstrip().startswith(("As for `", "As in `")):
            continue
        is_array = re.search(r"array.like|ndarray|Tensor", entry) and not entry.startswith("out ")
        if is_array and "shape" not in entry + description:
            yield f"{entry!r} has no shape"


def find_parameter_problems(parameters, entries):
    names = set()
    for entry, description in entries.items():
        names |= {name.strip("* ") for name in entry.partition(" : ")[0].split(",")}
        if not (" : " in entry or "*" in entry or description.lstrip().startswith("As ")):
            yield f"{entry!r} has no type"
    forwards_arguments = any(p.kind == p.VAR_KEYWORD for p in parameters)
    expected = {p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    if missing := expected - names:
        yield f"Parameters lacks {sorted(missing)}"
    if not forwards_arguments and (unknown := names - {p.name for p in parameters}):
        yield f"Parameters has the unknown {sorted(unknown)}"
    yield from find_entry_problems(entries)


def find_problems(value):
    is_class = inspect.isclass(value)
    docstring = inspect.cleandoc(value.__doc__ or "") if is_class else inspect.getdoc(value) or ""
    if not docstring:
        yield "it has no docstring"
    if match := FORBIDDEN_TEXT.search(docstring):
        yield f"it contains {match[0]!r}"
    if isinstance(value, property) or (is_class and issubclass(value, Exception)):
        return
    signature, sections = inspect.signature(value), parse_sections(docstring)
    parameters = [p for name, p in signature.parameters.items() if name != "self"]
    if is_class and issubclass(value, tuple):
        yield from find_parameter_problems(parameters, sections["Attributes"])
        return
    yield from find_parameter_problems(parameters, sections.get("Parameters", {}))
    yield from find_entry_problems(sections.get("Returns", {}))
    # The summary line of a function without parameters may describe its result.
    is_described = "Returns" in sections or (not parameters and docstring.startswith("Return "))
    if not (is_class or is_described or signature.return_annotation in (None, "None")):
        yield "it has no Returns"
    if (
        parameters
        and "Raises" not in sections
        and not value.__qualname__.endswith(NAMES_WITHOUT_ERRORS)
    ):
        yield "it has no Raises"


@pytest.mark.parametrize("value", find_public_objects())
def test_docstring_is_complete(value):
    assert not list(find_problems(value))


@pytest.mark.parametrize("name", reference.__all__)
def test_reference_docstring_is_complete_or_names_the_compiled_function(name):
    function = getattr(reference, name)
    assert f"`fastnn.{name}`" in function.__doc__ or not list(find_problems(function))
