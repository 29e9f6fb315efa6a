"""Opens what `torch.save` wrote, without loading it: a zip file of a pickle and its storages."""

from __future__ import annotations

import io
import zipfile

_MOST_FILES = 10_000  # `zipfile` makes an object for each, before any can be checked


class Archive:
    def __init__(self, raw: bytes) -> None:
        if raw.count(b"PK\x01\x02") > _MOST_FILES:  # how an entry of the directory starts
            raise ValueError(f"it has over {_MOST_FILES} files")
        self._zip = zipfile.ZipFile(io.BytesIO(raw))
        # All are in one folder, which is named after the file that was written.
        self._files = {entry.filename.partition("/")[2]: entry for entry in self._zip.infolist()}
        if "byteorder" in self._files and self.read("byteorder") != b"little":
            raise ValueError("its numbers are not little-endian")

    def read(self, name: str) -> bytes:
        """The pickle is "data.pkl", and a storage is "data/" and its key."""
        entry = self._files[name]
        if entry.compress_type != zipfile.ZIP_STORED:  # it could unpack to any size
            raise ValueError(f"its {name} is compressed")
        return self._zip.read(entry)
