"""The command-line options. Each `dest` is the name of the Python parameter that it sets."""

from __future__ import annotations

from argparse import Action, ArgumentParser, ArgumentTypeError
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .. import __version__

_COUNT_OPTION_NAMES = ("batch_key", "counts_layer")
_EMBEDDING_OPTION_NAMES = ("radius", "dens_lambda", "scale_by", "random_state", "use_rep")
_NEIGHBORHOOD_OPTION_NAMES = (
    "condition_key",
    "sample_key",
    "reference",
    "covariates",
    *_COUNT_OPTION_NAMES,
)
# `tl.variability` has its own `use_rep`, so the `dest` of that option needs a prefix.
_COMPARISON_PREFIX = "variability_"


class Analysis(NamedTuple):
    """The tools' keyword arguments. Omitted options are left out, so that the defaults apply."""

    method: str
    """Empty if no embedding is requested."""
    embedding_options: dict[str, Any]
    count_options: dict[str, Any]
    """Those of the local variability that a biological map draws."""
    comparison_options: dict[str, Any] | None
    """None if no comparison is requested."""
    comparison_flags: dict[str, str]
    """The flag for each parameter of `tl.variability`."""
    neighborhood_options: dict[str, Any] | None
    """None if no neighborhoods are requested."""
    report_options: dict[str, Any]
    n_jobs: int | None
    device: str


class Paths(NamedTuple):
    """The input, and the requested outputs."""

    input_path: Path
    output_path: Path | None
    plot_path: Path | None
    table_path: Path | None
    gene_table_path: Path | None
    force: bool
    """Whether existing outputs may be replaced."""


class ParsedCommand(NamedTuple):
    """A subcommand with its validated options."""

    name: str
    options: dict[str, Any]
    """The keyword arguments of the subcommand's function."""
    flags: dict[str, str]
    """The subcommand's flag for each parameter name, such as "--threads" for `n_jobs`."""


def parse_command(arguments: Sequence[str] | None) -> ParsedCommand:
    """Parse `arguments`, or `sys.argv` if None. Exit on `--help`, `--version` or a usage error."""
    parser = ArgumentParser(
        prog="scdensmap", description="Density-preserving embeddings of single cells."
    )
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    demo_parser = subparsers.add_parser("demo", help="embed Scanpy's 700 bundled blood cells")
    _add_plot_option(demo_parser, "write a plot of UMAP and both densMAPs to this file")
    flags_by_command = {}
    for name, help_text, add_options in (
        ("embed", "add an embedding and local radii to a file", _add_embed_options),
        ("compare", "write the tables of a comparison of variability", lambda _: []),
        ("report", "write an HTML report, computing what the file lacks", _add_report_options),
    ):
        subparser = subparsers.add_parser(name, help=help_text, description=help_text)
        actions = [*add_options(subparser), *_add_common_options(subparser)]
        flags_by_command[name] = _get_flags(actions), _get_flags(_add_comparison_options(subparser))

    options = vars(parser.parse_args(arguments))
    name = options.pop("command")
    if name == "demo":  # Its caption recommends an option of `embed`.
        return ParsedCommand(name, options, {"plot_path": "--plot", "radius": "--radius"})
    flags, comparison_flags = flags_by_command[name]
    if message := _find_usage_error(name, options, comparison_flags):
        subparsers.choices[name].error(message)
    paths = Paths._make(options.get(field) for field in Paths._fields)
    analysis = _build_analysis(options, flags, comparison_flags)
    return ParsedCommand(name, {"paths": paths, "analysis": analysis}, flags | comparison_flags)


def _has_comparison(options: dict[str, Any]) -> bool:
    return bool(options["groupby"] or options["trend_key"])


def _find_usage_error(name: str, options: dict[str, Any], comparison_flags: dict[str, str]) -> str:
    """Return the message for options that cannot be combined or have no effect, or else ""."""
    if options.get("device") == "cuda" and options["method"] != "densmap":
        return "--device cuda needs --method densmap"
    if options.get("neighborhoods") and not (options["condition_key"] and options["sample_key"]):
        return "--neighborhoods needs --condition-key and --sample-key"
    if _has_comparison(options):
        return ""
    if options["condition_key"] and not options.get("neighborhoods"):
        return (
            "--condition-key compares within the groups of --groupby. To compare the conditions in "
            "all cells, pass their column as --groupby instead"
        )
    if name == "compare":
        return "--groupby or --trend-key is required"
    used_names: tuple[str, ...] = ()
    if options["neighborhoods"]:
        used_names = _NEIGHBORHOOD_OPTION_NAMES
    elif options["radius"] != "graph":
        used_names = _COUNT_OPTION_NAMES
    for dest, flag in comparison_flags.items():
        if options[dest] is not None and dest not in used_names:
            alternative = " or --radius biological" if dest in _COUNT_OPTION_NAMES else ""
            return f"{flag} needs --groupby{alternative}"
    return ""


def _build_analysis(
    options: dict[str, Any], flags: dict[str, str], comparison_flags: dict[str, str]
) -> Analysis:
    def select_options(dests: Iterable[str]) -> dict[str, Any]:
        return {
            dest.removeprefix(_COMPARISON_PREFIX): options[dest]
            for dest in dests
            if options.get(dest) is not None and dest not in Paths._fields
        }

    comparison_options = select_options([*comparison_flags, "random_state"])
    if options["gene_table_path"]:
        comparison_options["genes"] = True
    has_neighborhoods = options.get("neighborhoods")
    return Analysis(
        method=options.get("method", ""),
        embedding_options=select_options(_EMBEDDING_OPTION_NAMES),
        count_options=select_options(_COUNT_OPTION_NAMES),
        comparison_options=comparison_options if _has_comparison(options) else None,
        comparison_flags=flags
        | {dest.removeprefix(_COMPARISON_PREFIX): flag for dest, flag in comparison_flags.items()},
        neighborhood_options=select_options(_NEIGHBORHOOD_OPTION_NAMES)
        if has_neighborhoods
        else None,
        report_options=select_options(("title", "ratio")),
        n_jobs=options["n_jobs"],
        device=options.get("device", ""),
    )


def _get_flags(actions: list[Action]) -> dict[str, str]:
    """Return the long flag of each action that is not positional, by its `dest`."""
    return {action.dest: action.option_strings[-1] for action in actions if action.option_strings}


def _parse_lambda(text: str) -> float | str:
    try:
        return text if text == "auto" else float(text)
    except ValueError:
        raise ArgumentTypeError(f"must be a number or auto, not {text!r}") from None


def _add_plot_option(parser: ArgumentParser, help_text: str) -> Action:
    return parser.add_argument(
        "--plot", dest="plot_path", type=Path, metavar="FILE", help=help_text
    )


def _add_output_option(parser: ArgumentParser, help_text: str) -> Action:
    return parser.add_argument(
        "-o",
        "--output",
        dest="output_path",
        type=Path,
        metavar="OUT",
        required=True,
        help=help_text,
    )


def _add_embed_options(parser: ArgumentParser) -> list[Action]:
    return [
        _add_output_option(parser, "the .h5ad file or .zarr store to write"),
        _add_plot_option(parser, "write a plot of the embedding to this file"),
        *_add_embedding_options(parser, default_radius="graph"),
    ]


def _add_report_options(parser: ArgumentParser) -> list[Action]:
    return [
        _add_output_option(parser, "the .html file to write"),
        parser.add_argument("--title", help="the heading of the page"),
        parser.add_argument(
            "--ratio", type=float, help="the ratio for a next experiment to detect (default: 1.1)"
        ),
        *_add_embedding_options(parser, default_radius=None),
    ]


def _add_embedding_options(parser: ArgumentParser, default_radius: str | None) -> list[Action]:
    add_argument = parser.add_argument
    return [
        add_argument("--method", choices=["densmap", "densne"], default="densmap"),
        add_argument(
            "--radius",
            choices=["graph", "biological"],
            default=default_radius,
            help="biological spaces the cells by their variability in the counts (default: "
            f"{default_radius or 'biological if there are UMI counts'})",
        ),
        add_argument(
            "--lambda",
            dest="dens_lambda",
            type=_parse_lambda,
            metavar="WEIGHT",
            help="the weight of the density term, or auto",
        ),
        add_argument("--scale-by", metavar="COLUMN", help="draw these groups to scale"),
        add_argument(
            "--neighborhoods",
            action="store_true",
            help="also compare --condition-key in the neighborhoods of the graph",
        ),
        add_argument(
            "--device", choices=["cpu", "cuda"], default="cpu", help="cuda needs --method densmap"
        ),
    ]


def _add_common_options(parser: ArgumentParser) -> list[Action]:
    add_argument = parser.add_argument
    return [
        add_argument("input_path", type=Path, metavar="IN", help="an .h5ad file or .zarr store"),
        add_argument(
            "--use-rep",
            metavar="KEY",
            help="the representation to embed, and to measure in if there are no UMI counts",
        ),
        add_argument("--seed", dest="random_state", type=int, metavar="N", help="default: 0"),
        add_argument(
            "--threads", dest="n_jobs", type=int, metavar="N", help="default: all available cores"
        ),
        add_argument("--force", action="store_true", help="replace existing files"),
    ]


def _add_comparison_options(parser: ArgumentParser) -> list[Action]:
    """Add the options of `tl.variability`, and the paths of its tables."""
    add_argument = parser.add_argument_group("comparison of variability").add_argument
    return [
        add_argument("--groupby", metavar="COLUMN", help="compare these groups' variability"),
        add_argument("--trend-key", metavar="COLUMN", help="fit a trend along this numeric column"),
        add_argument("--sample-key", metavar="COLUMN", help="the biological replicates"),
        add_argument(
            "--batch-key", metavar="COLUMN", help="measure within these batches, also for --radius"
        ),
        add_argument("--condition-key", metavar="COLUMN", help="conditions to compare per group"),
        add_argument("--reference", metavar="LABEL", help="a label, rest (default) or all_pairs"),
        add_argument("--covariates", nargs="+", metavar="COLUMN", help="columns to adjust for"),
        add_argument(
            "--counts-layer",
            metavar="NAME",
            help="the counts, also for --radius: a layer, raw or X",
        ),
        add_argument(
            "--variability-use-rep",
            metavar="KEY",
            help="measure in this representation, noise included, and not in the counts",
        ),
        add_argument(
            "--mask-var", metavar="COLUMN", help="use the genes where this is true in var"
        ),
        add_argument(
            "--gene-symbols",
            metavar="COLUMN",
            help="the symbols in var, to name genes and to find mitochondrial ones",
        ),
        add_argument(
            "--genes", action="store_true", default=None, help="also test each gene or marker"
        ),
        add_argument(
            "--table",
            dest="table_path",
            type=Path,
            metavar="FILE",
            help="write the comparisons to this .tsv file",
        ),
        add_argument(
            "--gene-table",
            dest="gene_table_path",
            type=Path,
            metavar="FILE",
            help="write the tests of --genes, which it implies, to this .tsv file",
        ),
    ]
