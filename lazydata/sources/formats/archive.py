"""A tar archive, whose rows are those of the data files in it."""

from collections.abc import Callable, Iterator, Mapping

import pyarrow as pa

from lazydata.sources.base.files import Range
from lazydata.sources.formats.block_file import BlockFile
from lazydata.sources.formats.damage import Damage, skip
from lazydata.sources.transport import tar
from lazydata.sources.transport.handle import Handle


class ArchiveFile(BlockFile):
    """An archive is one block, with the members in the order in which they are stored.

    `choose` takes the size of each member by its path, and returns the paths of those that are data.
    """

    blocks = (None,)

    def __init__(
        self,
        handle: Handle,
        choose: Callable[[Mapping[str, int]], list[str]],
        open_member: Callable[[Handle], BlockFile],
    ) -> None:
        self._handle, self._choose, self._open_member = handle, choose, open_member
        self._chosen_numbers: frozenset[int] | None = None

    def decode(self, block: int) -> Iterator[pa.RecordBatch]:
        return (batch for *_, batch in self._batches())

    def byte_ranges(self, block: int) -> list[Range]:
        return [(0, self._handle.file.size)]

    def locate(self, block: int, row: int) -> str:
        for path, member, member_block, rows_before, batch in self._batches():
            if row < len(batch):
                return f"member {path!r}, {member.locate(member_block, rows_before + row)}"
            row -= len(batch)
        return "its end"

    def _batches(self) -> Iterator[tuple[str, BlockFile, int, int, pa.RecordBatch]]:
        """Yield each batch after its member's path and file, its block there, and the block's rows before it."""
        for path, handle in tar.open_members(self._handle, self._data_numbers()):
            try:
                member = self._open_member(handle)
                for block in range(len(member.blocks)):
                    rows_before = 0
                    for batch in member.decode(block):
                        yield path, member, block, rows_before, batch
                        rows_before += len(batch)
            except Damage as damage:
                skip(handle, damage, "files")

    def _data_numbers(self) -> frozenset[int]:
        """Return the numbers of the members that are data.

        An archive has no index, so this takes a pass over it, which waits until its rows are needed.
        """
        if self._chosen_numbers is None:
            members = tar.list_members(self._handle)
            chosen = self._choose({path: size for path, (_, size) in members.items()})
            self._chosen_numbers = frozenset(members[path][0] for path in chosen)
        return self._chosen_numbers
