"""Keeps copies of what a launch's jobs read, so that later edits cannot change it."""

from pathlib import Path

from batch_rl.config.load import LAUNCHES
from batch_rl.storage.files import output_file
from batch_rl.usercode.modules import short_checksum


class FrozenFiles:
    """Gathers the files while a launch is planned, and writes them only once it starts."""

    def __init__(self, root: Path):
        self._folder = root / LAUNCHES
        self._texts: dict[Path, str] = {}

    def add(self, name: str, suffix: str, text: str) -> Path:
        """Returns the file's path. That has a checksum in it, so no later launch changes what a waiting job reads."""
        path = self._folder / f"{name}.{short_checksum(text.encode())}{suffix}"
        self._texts[path] = text
        return path

    def write(self) -> None:
        for path, text in self._texts.items():
            with output_file(path) as temporary:
                temporary.write_text(text, encoding="utf-8")
