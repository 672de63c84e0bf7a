"""PyTorch's `.pt`, `.pth`, `.bin` and `.ckpt`, only through `weights_only=True`."""

import pickle
import warnings
import zipfile
from collections.abc import Mapping

from fedcore import _extras
from fedcore.structure.files import archives
from fedcore.structure.files.stored import Contents

# The older format starts with a pickle of this number.
_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")


def is_torchs(path: str) -> bool:
    with open(path, "rb") as file:
        start = file.read(32)
    return start.startswith(b"PK\x03\x04") or _MAGIC in start


def read(path: str, size: int) -> Contents:
    # `torch.load` would take other bytes for a pickle, or advise loading them unsafely.
    if not is_torchs(path):
        raise ValueError("it does not start as a file of PyTorch's does")
    torch = _extras.load("torch", "torch", "Reading a file of PyTorch's")
    contents, can_map = Contents(None), False
    with open(path, "rb") as file:
        is_archive = file.read(2) == b"PK"
    if is_archive:
        with zipfile.ZipFile(path) as archive:
            members = archives.members(archive, size).values()
        data = [member for member in members if "/data/" in member.filename]
        can_map = all(member.compress_type == zipfile.ZIP_STORED for member in data)
        if any(member.CRC for member in members):
            contents.checks = archives.checks(path)
        else:
            contents.skipped["checksums"] = "the file was saved without them"
        if any(member.filename.endswith("/constants.pkl") for member in members):
            return contents  # TorchScript is code.
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            loaded = torch.load(path, map_location="cpu", weights_only=True, mmap=can_map)
    except pickle.UnpicklingError:
        return contents
    if isinstance(loaded, list | tuple):
        loaded = dict(enumerate(loaded))
    contents.tensors = dict(loaded) if isinstance(loaded, Mapping) else {"value": loaded}
    return contents
