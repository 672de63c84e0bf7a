"""The `fedcore` command."""

import argparse
import io
import json
import os
import pathlib
import sys
from collections.abc import Sequence
from typing import Any

from fedcore import _core, structure
from fedcore.structure.escaping import printable

_FORMATS = """
A checkpoint is a file, or a folder with its shards, configuration and optimizer state. The formats
are safetensors, PyTorch's, Keras's, GGUF, NumPy's and fedcore's. No file's code is ever run.
Whatever is not checked is a finding, or is listed as skipped.
"""
_STATUS = """
exit status:
  0 if all is well, 1 if there are findings, 2 if the check could not be made
"""
_VALIDATE = """\
examples:
  fedcore validate --finite run/checkpoint-100 run/
  fedcore validate --outlier-factor 3 --html report.html model.safetensors updates/
"""
_DIFF = """\
examples:
  fedcore diff model.pt model.safetensors --strip-prefix module. --tied
  fedcore diff original/ converted/ --any-float --rtol 0.01 --ignore config.json/dtype
"""


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    command, as_json, page = options.pop("command"), options.pop("json"), options.pop("html", None)
    first, others, pairs = options.pop("first"), options.pop("others"), options.pop("tie")
    ties = {name: [b for a, b in pairs if a == name] for name, _ in pairs}
    options["tied"] = ties or options["tied"]
    report: structure.ValidationReport | structure.Comparison
    try:
        for path in first, *others:
            os.stat(path)
        if "rtol" in options:
            report = structure.compare(first, *others, **options)
        else:
            report = structure.validate(
                first, others, keep_norms=bool(page), progress=True, **options
            )
            if page:
                pathlib.Path(page).write_text(report.to_html(), "utf-8")
    except (OSError, ValueError, TypeError, ImportError, RecursionError) as error:
        command.exit(2, f"{command.prog}: error: {printable(str(error))}\n")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    print(json.dumps(report.to_dict()) if as_json else report)
    return 0 if report.ok else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fedcore", description="Tools of fedcore.")
    parser.add_argument("--version", action="version", version=_core.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, purpose: str, examples: str) -> argparse.ArgumentParser:
        added = commands.add_parser(
            name,
            help=purpose,
            description=f"{purpose.capitalize()}.\n{_FORMATS}",
            epilog=examples + _STATUS,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        added.set_defaults(command=added)
        added.add_argument("--json", action="store_true", help="print the whole report as JSON")
        _add_filters(added.add_argument_group("filters", "Each may be given more than once."))
        return added

    purpose = "check the names, dtypes and shapes in checkpoints against a reference"
    validate = command("validate", purpose, _VALIDATE)
    validate.add_argument(
        "first", metavar="REFERENCE", help="a checkpoint that is known to be good"
    )
    validate.add_argument(
        "others", metavar="PATH", nargs="+", help="a checkpoint, or a folder of them"
    )
    add = validate.add_argument_group("values", "Each of these implies --finite.").add_argument
    for flag, name, purpose in [
        ("--finite", "check_finite", "read the values: find NaN, infinity and wrong checksums"),
        ("--zeros", "check_zeros", "report tensors that hold only zeros"),
        ("--duplicates", "check_duplicates", "report candidates that have the same weights"),
    ]:
        add(flag, dest=name, action="store_true", help=purpose)
    add("--max-norm", type=float, metavar="X", help="report candidates whose norm is above X")
    add("--outlier-factor", type=float, metavar="X", help="report norms X times off the median")
    add("--html", metavar="FILE", help="write a page with each candidate and a plot of the norms")

    add = command(
        "diff", "say which tensors of two checkpoints differ, and by how much", _DIFF
    ).add_argument
    add("first", metavar="A", help="a checkpoint")
    add("others", metavar="B", nargs=1, help="another, which must have all of A's files")
    add("--rtol", type=float, default=0.0, help="the tolerance, relative to B's values (default 0)")
    add("--atol", type=float, default=0.0, help="the absolute tolerance (default 0)")
    return parser


def _add_filters(group: Any) -> None:
    for flag, name, metavar, purpose in [
        ("--ignore", "ignore", "PATTERN", "skip the tensors, settings or files of this name"),
        ("--strip-prefix", "strip_prefixes", "PREFIX", "take this off the start of each name"),
        ("--allow-infinite", "allow_infinite", "PATTERN", "let these tensors hold infinity"),
    ]:
        group.add_argument(
            flag, dest=name, metavar=metavar, action="append", default=[], help=purpose
        )
    group.add_argument("--any-float", action="store_true", help="let any float stand for any other")
    group.add_argument(
        "--tied", action="store_true", help="let weights that share memory be stored once"
    )
    group.add_argument(
        "--tie",
        nargs=2,
        metavar="NAME",
        action="append",
        default=[],
        help="let these two be stored once",
    )


if __name__ == "__main__":
    sys.exit(main())
