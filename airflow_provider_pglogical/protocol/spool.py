"""The messages of a transaction whose fate is not known yet."""

import tempfile
from collections.abc import Iterator

import pyarrow as pa

from airflow_provider_pglogical.protocol import arrays


class Spool:
    """Batches of messages in arrival order: in memory while small, then in a temporary file."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(max_size=1 << 20)  # noqa: SIM115
        self._sizes: list[tuple[int, int]] = []

    def append(self, messages: pa.LargeBinaryArray) -> None:
        data, bounds = arrays.buffers(messages)
        offsets = bounds - bounds[0]
        self._file.write(offsets.data)
        self._file.write(data[bounds[0] : bounds[-1]].data)
        self._sizes.append((offsets.nbytes, int(offsets[-1])))

    def __iter__(self) -> Iterator[pa.LargeBinaryArray]:
        self._file.seek(0)
        for offsets_size, data_size in self._sizes:
            offsets = memoryview(self._file.read(offsets_size)).cast("q")
            yield arrays.from_offsets(self._file.read(data_size), offsets)

    def __del__(self) -> None:
        self._file.close()
