"""Checks that dependencies point down the layers of src/ and fastnn/, and form no cycle.

The `.pxi` files of one extension module share a namespace, so Cython does not enforce their
dependencies. This script derives them from the names that each file uses, and compares them with
the file's header: a `cimport` per `.pxd` file, and `# requires:` lines for the `.pxi` files.

In fastnn/, every import except those under `TYPE_CHECKING` must point down, and the imports that
run at module level must form no cycle.

Usage: check_dependencies.py [--fix [FILE ...]]. `--fix` rewrites the headers (default: all).
"""

import argparse
import ast
import re
import sys
import textwrap
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LINE_LENGTH = 110

# From the top layer to the bottom one. A file may depend on its own layer and on later ones.
NATIVE_LAYERS = ["bindings", "executor", "ops", "gemm", "math", "simd", "runtime"]
PYTHON_LAYERS = [
    "__main__ __init__ _self_check cython_api",
    "sklearn torch",
    "_network _tabular",
    "_training",
    "preprocessing",
    "_inference",
    "_io",
    "layers",
    "_data",
    "_graph",
    "reference optim schedules _gradient_check _info _threads _threadpoolctl",
    "_ops init",
    "_dispatch",
    "_blas _cgroup _types _native",
]
# (importer, imported): imports inside a function that converts a PyTorch module or a table.
UPWARD_IMPORTS = {("_inference", "torch"), ("_ops", "_data")}

# The files of src/ that may name an instruction set.
TARGET_SPECIFIC_PATHS = (
    "simd/",
    "gemm/target_table.pxi",
    "runtime/cpu_detection.h",
    "runtime/kernel_entry_point.h",
)
INSTRUCTION_SET = re.compile(r"(?<![a-z])(?:avx|neon|vnni|sse\d)", re.IGNORECASE)

COMMENT_OR_STRING = re.compile(r'""".*?"""|"[^"\n]*"|#[^\n]*', re.DOTALL)
IDENTIFIER = re.compile(r"(?<![\w.])[A-Za-z_]\w*")
HEADER_STATEMENT = re.compile(
    rf"^(?:from (?:{'|'.join(NATIVE_LAYERS)})\.[\w.]+ cimport (?:\([^)]*\)|.*)|# requires: .*)\n",
    re.MULTILINE,
)

DependencyGraph = dict[str, set[str]]


def strip_source(source: str) -> str:
    """Removes the dependency header, comments and strings."""
    return COMMENT_OR_STRING.sub("", HEADER_STATEMENT.sub("", source))


def parse_declared_name(declaration: str) -> list[str]:
    """Returns the name in a C-style declaration, as a list of at most one."""
    if function_pointer := re.match(r"ctypedef [^(]*\(\*(\w+)\)", declaration):
        return [function_pointer[1]]
    declaration = re.sub(r"^cdef (inline )?\([^)]*\)", "", declaration)  # a tuple return type
    names = IDENTIFIER.findall(re.split(r"[(\[=:]", declaration)[0])
    return [name for name in names[-1:] if name not in ("enum", "from", "pass", "nogil")]


def find_definitions(code: str) -> set[str]:
    """Returns the module-level names, including enum members and extern declarations."""
    names: set[str] = set()
    block = inner_block = ""
    for line in filter(str.strip, code.splitlines()):
        indent = len(line) - len(line.lstrip())
        if indent == 0:
            block = line
            if re.match(r"(cdef|cpdef|ctypedef|def) ", line):
                names.update(parse_declared_name(line))
        elif block.startswith("cdef extern") and indent == 4:
            inner_block = line
            names.update(parse_declared_name(line.strip()))
        elif re.search(r"\benum\b", inner_block if block.startswith("cdef extern") else block):
            names.update(re.findall(r"^\s+([A-Z]\w*)\s*(?:=|$)", line))
    return names


def find_references(code: str) -> set[str]:
    """Returns the names that are called, or are used and not declared as a variable or field."""
    code = re.sub(r"\(\*\w+\)\(", "(", code)  # the name of a function pointer
    called = set(re.findall(r"(?<![\w.])(\w+)\(", code))
    variables = set(re.findall(r"(?<![\w.])([a-z_]\w*) (?:=|in|from) ", code))
    typed_name = (
        r"\b(?!(?:return|else|if|in|and|or|not|cdef|const|inline)\b)\w+\** (\w+)(?=[,)\[\n])"
    )
    variables.update(name for name in re.findall(typed_name, code) if name.islower())
    for declarators in re.findall(r"^ +cdef (?:const )?\S+ ([^(\n]*)", code, re.MULTILINE):
        variables.update(re.findall(r"(?:^|, )(\w+)", declarators))
    return called | (set(IDENTIFIER.findall(code)) - variables)


def format_header(dependencies: dict[str, set[str]]) -> str:
    """Formats the header for a mapping from each required file to the names used from it."""
    lines = []
    for path in sorted(path for path in dependencies if path.endswith(".pxd")):
        statement = f"from {path.removesuffix('.pxd').replace('/', '.')} cimport "
        names = ", ".join(sorted(dependencies[path]))
        if len(statement + names) > LINE_LENGTH:
            wrapped = textwrap.indent(textwrap.fill(names + ",", LINE_LENGTH - 4), "    ")
            names = f"(\n{wrapped}\n)"
        lines.append(statement + names)
    included = " ".join(sorted(path for path in dependencies if path.endswith(".pxi")))
    prefix = "# requires: "
    lines += [prefix + line for line in textwrap.wrap(included, LINE_LENGTH - len(prefix))]
    return "".join(line + "\n" for line in lines)


def replace_header(source: str, header: str) -> str:
    """Puts `header` after the opening comment and the external cimports."""
    body = HEADER_STATEMENT.sub("", source)
    opening = re.match(r"(?:(?:#.*\n)+\n+)?(?:(?:from|cimport|import) .*\n+)*", body)
    assert opening is not None
    parts = [opening[0].strip("\n"), header.strip("\n")]
    rest = body[opening.end() :].lstrip("\n")
    starts_with_function = re.match(
        r"(#.*\n)*(def |cpdef (?!enum)|cdef class |cdef [^=\n]*\()", rest
    )
    preamble = "\n\n".join(filter(None, parts))
    return preamble + ("\n\n\n" if starts_with_function else "\n\n") + rest if preamble else rest


def find_native_dependencies(sources: dict[str, str]) -> dict[str, dict[str, set[str]]]:
    """Returns, for each file, the names that it uses from each other file."""
    code = {path: strip_source(source) for path, source in sources.items()}
    definitions = {path: find_definitions(text) for path, text in code.items()}
    dependencies: dict[str, dict[str, set[str]]] = {}
    for path, text in code.items():
        references = find_references(text) - definitions[path]
        dependencies[path] = {
            other: references & names
            for other, names in definitions.items()
            # The `.pxi` files of runtime/ belong to a separate extension module.
            if references & names
            and (
                other.endswith(".pxd")
                or other.startswith("runtime/") == path.startswith("runtime/")
            )
        }
    return dependencies


def check_layers(graph: DependencyGraph, layer_indices: dict[str, int]) -> Iterator[str]:
    """Yields an error for each dependency on a higher layer."""
    for source, targets in sorted(graph.items()):
        for target in sorted(targets):
            if layer_indices[target] < layer_indices[source]:
                yield f"{source} depends on {target}, which is in a higher layer"


def check_cycles(graph: DependencyGraph) -> Iterator[str]:
    """Yields an error for one cycle, if there is any."""
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        yield "dependency cycle: " + " -> ".join(reversed(error.args[1]))


def check_native(directory: Path, paths_to_fix: list[Path] | None = None) -> Iterator[str]:
    """Yields the errors in a tree of Cython files. An empty `paths_to_fix` fixes every header."""
    sources = {
        path.relative_to(directory).as_posix(): path.read_text()
        for path in sorted(directory.glob("*/**/*.px[di]"))
    }
    dependencies = find_native_dependencies(sources)
    for path, source in sources.items():
        header = format_header(dependencies[path])
        if header == "".join(HEADER_STATEMENT.findall(source)):
            continue
        if paths_to_fix == [] or directory / path in (paths_to_fix or []):
            (directory / path).write_text(replace_header(source, header))
        else:
            yield f"{path}: the dependency header is out of date; run with --fix"
    graph = {path: set(targets) for path, targets in dependencies.items()}
    yield from check_layers(
        graph, {path: NATIVE_LAYERS.index(path.split("/")[0]) for path in graph}
    )
    yield from check_cycles(graph)


def check_instruction_sets(directory: Path) -> Iterator[str]:
    """Yields an error for each native file outside TARGET_SPECIFIC_PATHS that names one."""
    for path in sorted([*directory.rglob("*.p[xy][dix]"), *directory.rglob("*.h")]):
        name = path.relative_to(directory).as_posix()
        match = INSTRUCTION_SET.search(path.read_text())
        if match and not name.startswith(TARGET_SPECIFIC_PATHS):
            yield f"{name} names the instruction set {match[0]}"


def find_imports(node: ast.AST, is_deferred: bool = False) -> Iterator[tuple[str, bool]]:
    """Yields each imported dotted name, and whether the import is inside a function."""
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Import):
        yield from ((alias.name, is_deferred) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from ((f"{node.module}.{alias.name}", is_deferred) for alias in node.names)
    elif isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        children = [*node.orelse]
    for child in children:
        yield from find_imports(child, is_deferred or isinstance(node, ast.FunctionDef))


def check_python(directory: Path) -> Iterator[str]:
    """Yields the errors in the package at `directory`."""
    paths = {
        ".".join(path.relative_to(directory.parent).with_suffix("").parts): path
        for path in sorted(directory.rglob("*.py"))
    }
    subpackages = {module: module.split(".")[1] for module in paths}
    layers = {name: index for index, names in enumerate(PYTHON_LAYERS) for name in names.split()}
    if unknown := set(subpackages.values()) - set(layers):
        yield from (f"{name} is missing from PYTHON_LAYERS" for name in sorted(unknown))
        return
    all_imports: DependencyGraph = {module: set() for module in paths}
    eager_imports: DependencyGraph = {module: set() for module in paths}
    for module, path in paths.items():
        for name, is_deferred in find_imports(ast.parse(path.read_text(encoding="utf-8"))):
            parent = name.rpartition(".")[0]
            candidates = (name, f"{name}.__init__", parent, f"{parent}.__init__")
            target = next((candidate for candidate in candidates if candidate in paths), module)
            # The root defines these two constants before it imports anything.
            if target == module or name.endswith((".__version__", "._BUILT")):
                continue
            if not is_deferred:
                eager_imports[module].add(target)
            if not is_deferred or (subpackages[module], subpackages[target]) not in UPWARD_IMPORTS:
                all_imports[module].add(target)
    yield from check_layers(all_imports, {module: layers[subpackages[module]] for module in paths})
    yield from check_cycles(eager_imports)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fix", nargs="*", type=lambda path: Path(path).resolve(), metavar="FILE")
    errors = [
        *check_native(ROOT / "src", parser.parse_args().fix),
        *check_instruction_sets(ROOT / "src"),
        *check_python(ROOT / "fastnn"),
    ]
    for error in errors:
        print(error, file=sys.stderr)
    return bool(errors)


if __name__ == "__main__":
    sys.exit(main())
