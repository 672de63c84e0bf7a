"""The `fedcore` command."""

import argparse
import contextlib
import importlib.util
import io
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tqdm

from fedcore import _core, _extras, structure
from fedcore.program import array_files
from fedcore.structure.inspection import error_text
from fedcore.structure.reports import printable

_DESCRIPTION = """\
Check that files hold the same arrays as a reference file: the same names, dtypes and shapes.

The files are .safetensors, .npz and .npy files, and fedcore's checkpoints. Only their headers are
read, unless --finite is given. Nothing is unpickled. A damaged file is a finding.
"""
_EPILOG = """\
examples:
  fedcore validate model.safetensors updates/
  fedcore validate --finite --json run/program_state_0.npz run/ > report.json

exit status:
  0 if all files match, 1 if there are findings, 2 if the check could not be made
"""


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fedcore", description="Tools of fedcore.")
    parser.add_argument("--version", action="version", version=_core.__version__)
    command = parser.add_subparsers(required=True, metavar="COMMAND").add_parser(
        "validate",
        help="check files of arrays against a reference file",
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    command.add_argument("reference", metavar="REFERENCE", help="a file that is known to be good")
    command.add_argument("paths", metavar="PATH", nargs="+", help="a file, or a folder to search")
    command.add_argument("--finite", action="store_true", help="also look for NaN and infinity")
    command.add_argument("--json", action="store_true", help="print every finding, as JSON")
    options = parser.parse_args(arguments)
    try:
        report = _validate(options.reference, options.paths, options.finite)
    except _MisuseError as error:
        command.error(printable(str(error)))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    summary = {"ok": report.ok, "total": report.total, "failed": report.failed}
    print(json.dumps({**summary, "groups": report.to_records()}) if options.json else report)
    return 0 if report.ok else 1


class _MisuseError(Exception):
    pass


def _validate(reference: str, paths: Sequence[str], finite: bool) -> structure.ValidationReport:
    try:
        files = array_files.find(paths)
    except (OSError, ValueError) as error:
        raise _MisuseError(error) from None
    needs_extra = any(path.lower().endswith(".safetensors") for path in [reference, *files])
    if needs_extra and not importlib.util.find_spec("safetensors"):
        raise _MisuseError(_extras.advice("safetensors", "Reading a .safetensors file"))
    try:
        with array_files.opened(reference) as nest:
            expected = nest
    except Exception as error:  # The formats' libraries raise many classes, by which byte is wrong.
        raise _MisuseError(
            f"The reference {reference} cannot be read: {error_text(error)}"
        ) from None
    with _Files(files) as candidates:
        return structure.validate(expected, candidates, check_finite=finite)


class _Files(contextlib.ExitStack, Mapping[str, Any]):
    """Each file's nest, with a progress bar. Only the file that was last asked for is open."""

    def __init__(self, paths: Sequence[str]) -> None:
        super().__init__()
        self._paths = paths

    def __len__(self) -> int:
        return len(self._paths)

    def __iter__(self) -> Iterator[str]:
        return iter(tqdm.tqdm(self._paths, unit="file", disable=None, leave=False))

    def __getitem__(self, path: str) -> Any:
        self.close()
        return self.enter_context(array_files.opened(path))


if __name__ == "__main__":
    sys.exit(main())
