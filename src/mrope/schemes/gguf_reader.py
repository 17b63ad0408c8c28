"""The `gguf` package's reader, held to limits. This file has all the private names of it that we use.

On its own, the reader makes arrays for each token of a vocabulary, which takes seconds, and it runs without
end on a list whose stated length is wrong.
"""

import struct
from typing import Any

from gguf import GGUFEndian, GGUFReader, GGUFValueType

MAX_KEYS = MAX_TENSORS = 2**16
MAX_ITEMS = 2**22  # Of all lists together. A large vocabulary with its merges has about a quarter of that.
MAX_READ_ITEMS = 16  # Longer lists hold no rotary setting, and are passed over.
MAX_VALUE_BYTES = 2**26
_LIST_HEAD = 12  # The type of its items, and their number.


class MetadataReader(GGUFReader):
    """Long lists read as empty. Of the tensors it has the rotary ones, so the weights may be of any type."""

    _items = 0

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if count > MAX_VALUE_BYTES:
            raise ValueError(f"a value may have at most {MAX_VALUE_BYTES >> 20} MiB")
        values = super()._get(offset, dtype, count, override_order)
        if len(values) < count:
            raise ValueError("it ends early")
        return values

    def _build_fields(self, offs: int, count: int) -> int:
        return super()._build_fields(offs, _at_most(count, MAX_KEYS, "keys"))

    def _build_tensor_info(self, offs: int, count: int) -> Any:
        return super()._build_tensor_info(offs, _at_most(count, MAX_TENSORS, "tensors"))

    def _build_tensors(self, start_offs: int, fields: list[Any]) -> None:
        super()._build_tensors(start_offs, [field for field in fields if field.name.startswith("rope_")])

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, count = self._get(orig_offs, "u4")[0], int(self._get(orig_offs + 4, "u8")[0])
        if kind == GGUFValueType.ARRAY:
            raise ValueError("a list may not hold lists")
        self._items = _at_most(self._items + count, MAX_ITEMS, "items in its lists")
        if count <= MAX_READ_ITEMS:
            return super()._get_field_parts(orig_offs, raw_type)
        end = self._end_of_list(orig_offs + _LIST_HEAD, GGUFValueType(kind), count)
        return end - orig_offs, [], [], [GGUFValueType.ARRAY]

    def _end_of_list(self, offset: int, kind: GGUFValueType, count: int) -> int:
        if kind != GGUFValueType.STRING:
            return offset + int(self._get(offset, self.gguf_scalar_to_np[kind], count).nbytes)
        length, data = struct.Struct("<Q" if self.endianess == GGUFEndian.LITTLE else ">Q"), self.data.data
        for _ in range(count):
            if offset + length.size > len(data):
                break
            offset += length.size + length.unpack_from(data, offset)[0]
        else:
            if offset <= len(data):
                return offset
        raise ValueError("it ends early")


def _at_most(count: int, limit: int, what: str) -> int:
    if count > limit:
        raise ValueError(f"it may have at most {limit:,} {what}; got {count:,}")
    return count
