"""Sphinx configuration of the manual."""

from scdensmap import __version__ as release  # noqa: F401

project = "scdensmap"
author = "the scdensmap developers"
copyright = f"2027, {author}"
extensions = ["myst_parser"]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
html_theme = "furo"
