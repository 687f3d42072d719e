"""MkDocs hooks that generate the home page, the changelog, the API reference and the navigation."""

import re
from importlib import import_module
from inspect import getdoc
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parent.parent
PUBLIC_MODULES = (
    "fastnn",
    "fastnn.layers",
    "fastnn.optim",
    "fastnn.init",
    "fastnn.schedules",
    "fastnn.preprocessing",
    "fastnn.sklearn",
    "fastnn.torch",
    "fastnn.torch.optim",
    "fastnn.cython_api",
)


def read_root_page(name: str) -> str:
    """Returns a page of the repository's root, with its links relative to docs/."""
    text = (ROOT / name).read_text("utf-8")
    return text.replace("](docs/", "](").replace("](CHANGELOG.md", "](changelog.md")


def format_reference_page(module_name: str) -> str:
    module = import_module(module_name)
    names = [name for name in getattr(module, "__all__", []) if callable(getattr(module, name))]
    entries = [f"::: {module_name}.{name}" for name in names]
    return "\n\n".join([f"# `{module_name}`", getdoc(module) or "", *entries]) + "\n"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """The manual's pages follow the order of the README's table."""
    home_page = read_root_page("README.md")
    table_order = re.findall(r"\]\(([\w-]+\.md)", home_page.partition("## Documentation")[2])
    written_pages = [file.src_uri for file in files.documentation_pages()]
    manual = [page for page in dict.fromkeys(table_order + written_pages) if page in written_pages]
    generated = {"index.md": home_page, "changelog.md": read_root_page("CHANGELOG.md")}
    generated |= {f"reference/{name}.md": format_reference_page(name) for name in PUBLIC_MODULES}
    for uri, content in generated.items():
        files.append(File.generated(config, uri, content=content))
    reference = [{name: f"reference/{name}.md"} for name in PUBLIC_MODULES]
    config.nav = ["index.md", {"Manual": manual}, {"API reference": reference}, "changelog.md"]
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    """Redirects the manual's links to the repository's root."""
    markdown = markdown.replace("](../CHANGELOG.md", "](changelog.md")
    return markdown.replace("](../README.md", "](index.md")
