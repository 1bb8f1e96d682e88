"""The files that shape a model's results, and whether they are still the same."""

import contextlib
import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from mlxserve.errors import FilesChanged
from mlxserve.models.shards import INDEX, WEIGHTS

VOCABULARIES = (
    "tokenizer.json", "tokenizer.model", "tokenizer.jsonl", "*.tiktoken", "tiktoken.model", "vocab.json",
    "vocab.txt",
)  # fmt: skip
NEEDED_FILES = (
    WEIGHTS, *VOCABULARIES, "config.json", "generation_config.json", "hf_quant_config.json",
    "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt",
    "chat_template.jinja", "chat_template.json", "modules.json", "sentence_bert_config.json",
    "config_sentence_transformers.json", "*_Pooling/config.json", "*_Dense/config.json",
    "*_Dense/model.safetensors",
)  # fmt: skip
"""The files that loading reads, if the repository has them. Other programs may leave the rest out."""
CODE = "*.py"
OPTIONAL_FILES = (INDEX, "preprocessor_config.json", "processor_config.json")


class Stamp(NamedTuple):
    """Any write changes `changed_at`, even if the size stays and the modification time is set back."""

    inode: int
    size: int
    modified_at: int
    changed_at: int

    @classmethod
    def of(cls, file: Path | int) -> "Stamp | None":
        try:
            status = os.stat(file)  # noqa: PTH116 (it may be a descriptor)
        except OSError:
            return None
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@dataclass(frozen=True)
class FileSet:
    """Files as they were at one moment. Make it before reading them, and check it afterwards."""

    stamps: Mapping[Path, Stamp | None] = field(default_factory=dict)

    @classmethod
    def of(cls, files: Iterable[Path]) -> "FileSet":
        return cls({file: Stamp.of(file) for file in files})

    @classmethod
    def beside_the_weights(cls, folder: Path) -> "FileSet":
        patterns = (pattern for pattern in (*NEEDED_FILES, *OPTIONAL_FILES, CODE) if pattern != WEIGHTS)
        return cls.of(file for pattern in patterns for file in folder.glob(pattern))

    def __or__(self, other: "FileSet") -> "FileSet":
        return FileSet({**other.stamps, **self.stamps})

    @property
    def digest(self) -> str:
        return hashlib.sha256(ascii(sorted(self.stamps.items())).encode()).hexdigest()

    def first_changed(self) -> Path | None:
        return next((file for file, stamp in self.stamps.items() if Stamp.of(file) != stamp), None)

    def is_rewritten(self, file: Path) -> bool:
        """A new mode or attribute does not count, nor does a disk that is unplugged."""
        then, now = self.stamps[file], Stamp.of(file)
        return bool(then and now and then != now._replace(changed_at=then.changed_at))

    def check(self) -> None:
        if file := self.first_changed():
            raise FilesChanged(file)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Wrap code that reads the files. If they have changed, that is its error, whatever else it met."""
        try:
            yield
        finally:
            self.check()
