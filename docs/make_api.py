"""Write the public functions' docstrings to docs/api.md, below its heading "Functions"."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from pathlib import Path

import scdensmap as dm

PAGE_PATH = Path(__file__).with_name("api.md")
FUNCTIONS_HEADING = "## Functions\n"
PUBLIC_MODULES = ("pp", "tl", "get", "pl")


def _convert_to_markdown(text: str) -> str:
    """Convert reStructuredText literals to code spans, and definition lists to bullet lists."""
    text = text.replace("``", "`")
    text = re.sub(r"^(\S.*)\n((?: {4}.*\n?)+)", r"- \1: \2", text, flags=re.M)
    # Join each definition's indented lines, and format parameter names as code.
    text = re.sub(r"\n? {4,}", " ", text)
    text = re.sub(r"^- ([\w*]+):", r"- `\1`:", text, flags=re.M)
    text = text.replace(":  ", ": ")
    # Insert a blank line between a paragraph and the list that follows it.
    return re.sub(r"^([^-\n].*\n)- ", r"\1\n- ", text, flags=re.M)


def _format_section(name: str, function: Callable[..., object]) -> str:
    """Return the heading, the signature without annotations and the docstring of `function`."""
    parameters = inspect.signature(function).parameters.values()
    signature = inspect.Signature(
        [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    )
    summary, *sections = re.split(r"^(\w+)\n-+\n", inspect.getdoc(function), flags=re.M)
    blocks = [f"### `{name}`", f"`dm.{name}{signature}`", _convert_to_markdown(summary)]
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        markdown = f"```pycon\n{body}\n```" if title == "Examples" else _convert_to_markdown(body)
        blocks += [f"**{title}**", markdown]
    return "".join(f"\n{block.strip()}\n" for block in blocks)


def build_page() -> str:
    """Return the page's existing introduction, followed by a section for each public function."""
    introduction = PAGE_PATH.read_text("utf-8").partition(FUNCTIONS_HEADING)[0]
    sections = []
    for module_name in PUBLIC_MODULES:
        module = getattr(dm, module_name)
        for name in module.__all__:
            sections.append(_format_section(f"{module_name}.{name}", getattr(module, name)))
    sections.append(_format_section("write_report", dm.write_report))
    return introduction + FUNCTIONS_HEADING + "".join(sections)


if __name__ == "__main__":
    PAGE_PATH.write_text(build_page(), "utf-8")
