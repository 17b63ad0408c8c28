"""The safetensors files that go to a port and come back from it."""

import safetensors
import safetensors.torch
from torch import Tensor

from mrope.analysis.formatting import format_error
from mrope.schemes.files import FilePath, check_source, check_target, write_atomically
from mrope.verification.probe import MAX_VALUES

_MAX_FILE_BYTES = 16 * MAX_VALUES  # The largest probe in float64, twice over.


class TensorFile:
    """`kind` names the file in errors."""

    def __init__(self, kind: str, path: FilePath) -> None:
        self.kind, source = kind, check_source(kind, path)
        if source.stat().st_size > _MAX_FILE_BYTES:
            raise ValueError(f"{kind} may be at most {_MAX_FILE_BYTES >> 20} MiB; {str(path)!r} is larger")
        try:
            self.tensors = safetensors.torch.load_file(source)
            with safetensors.safe_open(source, "pt") as file:
                self.metadata: dict[str, str] = file.metadata() or {}
        except (safetensors.SafetensorError, OSError) as error:
            raise ValueError(
                f"{kind} cannot be read as safetensors from {str(path)!r} ({format_error(error)})"
            ) from error

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise ValueError(
                f"{self.kind} must hold a tensor named {name!r}; got {sorted(self.tensors)!s:.200}"
            )
        return self.tensors[name]


def write_tensors(
    path: FilePath, tensors: dict[str, Tensor], metadata: dict[str, str], overwrite: bool
) -> None:
    target = check_target(path, (".safetensors",), overwrite)
    write_atomically(target, safetensors.torch.save(tensors, metadata))
