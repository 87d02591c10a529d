"""Records kept on disk until a server takes them.

Format 1. Each process has a folder of numbered segments, `000001.spool`. A line is
`<CRC-32 of the rest, 8 hex digits> <route> <number of values> <JSON>`. A segment's first line has the route
`header` and holds the format and the ticket. `seat.json` holds the run and attempt once they are known.
"""

import errno
import json
import os
import sys
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

from stepwatch.client.batches import Record
from stepwatch.client.tickets import Seat, Ticket

FORMAT = 1
DEFAULT_LIMIT_BYTES = 2**30
SEGMENT_BYTES = 4 * 2**20
_QUIET_SECONDS = 60  # Where files cannot be locked, a spool written since then counts as in use.


class UnreadableSpool(Exception):
    pass


class Window(NamedTuple):
    """The oldest records, and where in the oldest segment they end."""

    records: list[Record]
    end: int
    damaged: int


def spool_root() -> Path:
    return Path(os.path.abspath(os.path.expanduser(os.environ.get("STEPWATCH_SPOOL") or ".stepwatch")))


class Spool:
    """A first-in, first-out queue of records. Nothing is created until one is appended."""

    def __init__(self, folder: Path, ticket: Ticket, limit_bytes: int = DEFAULT_LIMIT_BYTES) -> None:
        self.folder = folder
        self.ticket = ticket
        self.seat: Seat | None = None
        self._limit_bytes = limit_bytes
        self._sizes: dict[Path, int] = {}  # Oldest first.
        self._offset = 0  # Within the oldest segment.
        self._last_number = 0
        self._lock: BinaryIO | None = None

    @classmethod
    def new(cls, root: Path, ticket: Ticket, limit_bytes: int = DEFAULT_LIMIT_BYTES) -> Self:
        return cls(root / f"{_prefix(ticket)}{os.urandom(4).hex()}", ticket, limit_bytes)

    @classmethod
    def open(cls, folder: Path) -> Self | None:
        """What a process left, or None if that is nothing."""
        paths = sorted(folder.glob("*.spool"))
        ticket = next(filter(None, map(_read_ticket, paths)), None)
        if ticket is None:
            if any(path.read_bytes().count(b"\n") > 1 for path in paths):
                raise UnreadableSpool("its header is damaged")
            return None
        spool = cls(folder, ticket)
        spool.rescan()
        with suppress(OSError, ValueError, TypeError):
            spool.seat = Seat(**json.loads((folder / "seat.json").read_bytes()))
        return spool

    def rescan(self) -> None:
        self._sizes = {path: path.stat().st_size for path in sorted(self.folder.glob("*.spool"))}

    def __bool__(self) -> bool:
        return bool(self._sizes)

    def append(self, records: Sequence[Record]) -> None:
        """Writes all of them or, raising OSError, none."""
        data = b"".join(map(_line, records))
        if sum(self._sizes.values()) + len(data) > self._limit_bytes and any(r.values for r in records):
            raise OSError(errno.EFBIG, f"it has reached its limit of {self._limit_bytes / 2**20:,.0f} MB")
        path = next(reversed(self._sizes), None)
        if path is None or self._sizes[path] >= SEGMENT_BYTES or not path.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            self.claim()
            self._last_number += 1
            path = self.folder / f"{self._last_number:06}.spool"
            data = _line(Record.of("header", {"format": FORMAT, "ticket": asdict(self.ticket)})) + data
        size = self._sizes.get(path, 0)
        try:
            with open(path, "ab") as file:
                file.write(data)
        except OSError:
            with suppress(OSError):
                os.truncate(path, size) if size else path.unlink()
            raise
        self._sizes[path] = size + len(data)
        if not size and self.seat is not None:
            self.remember(self.seat)

    def remember(self, seat: Seat) -> None:
        self.seat = seat
        if self._sizes:
            with suppress(OSError):  # Without it, the ticket is shown again.
                (self.folder / "seat.json").write_text(json.dumps(seat._asdict()))

    def read(self, most_bytes: int, most_records: int) -> Window:
        records: list[Record] = []
        damaged, end = 0, self._offset
        path = next(iter(self._sizes))
        try:
            with open(path, "rb") as file:
                file.seek(end)
                while end - self._offset < most_bytes and len(records) < most_records:
                    if not (line := file.readline()):
                        return Window(records, self._sizes[path], damaged)
                    end += len(line)
                    if (record := _parse(line)) is None:
                        damaged += 1
                    elif record.route != "header":
                        records.append(record)
        except FileNotFoundError:
            end = self._sizes[path]
        return Window(records, end, damaged)

    def advance(self, window: Window) -> None:
        """Forgets a window that the server has taken."""
        path = next(iter(self._sizes))
        self._offset = window.end
        if window.end >= self._sizes[path]:
            del self._sizes[path]
            self._offset = 0
            with suppress(OSError):
                path.unlink()

    def claim(self) -> bool:
        """Marks the folder as in use until `release` or this process's end. False if it already is."""
        if self._lock is not None:
            return True
        lock = open(self.folder / "lock", "ab")  # noqa: SIM115
        try:
            if sys.platform == "win32":
                raise OSError(errno.ENOLCK, "no locks")
            import fcntl

            # Unlike `flock`, this is not inherited by forked workers, which may outlive the job.
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES) or self._written_lately():
                lock.close()
                return False
        self._lock = lock
        return True

    def release(self) -> None:
        if self._lock is not None:
            self._lock.close()
            self._lock = None
        if not self._sizes:
            with suppress(OSError):
                for name in ("seat.json", "lock"):
                    (self.folder / name).unlink(missing_ok=True)
                self.folder.rmdir()

    def earlier_tickets(self) -> list[Ticket]:
        """Of this rank's earlier launches that never reached a server, oldest first."""
        tickets = []
        with suppress(OSError):
            for folder in self.folder.parent.glob(f"{_prefix(self.ticket)}*"):
                with suppress(UnreadableSpool):
                    spool = Spool.open(folder)
                    if spool is not None and spool.seat is None and spool.ticket.time < self.ticket.time:
                        tickets.append(spool.ticket)
        return sorted(tickets, key=lambda ticket: ticket.time)

    def _written_lately(self) -> bool:
        return any(
            time.time() - path.stat().st_mtime < _QUIET_SECONDS for path in self.folder.glob("*.spool")
        )


def spool_folders(root: Path) -> Iterator[Path]:
    yield from sorted({path.parent for pattern in ("*.spool", "*/*.spool") for path in root.glob(pattern)})


def _prefix(ticket: Ticket) -> str:
    return f"{ticket.key}-rank{ticket.rank}-"


def _line(record: Record) -> bytes:
    rest = b"%s %d %s" % (record.route.encode(), record.values, record.body)
    return b"%08x %s\n" % (zlib.crc32(rest), rest)


def _parse(line: bytes) -> Record | None:
    checksum, _, rest = line.rstrip(b"\r\n").partition(b" ")
    if checksum != b"%08x" % zlib.crc32(rest) or not rest:
        return None
    route, values, body = rest.split(b" ", 2)
    return Record(route.decode(), body, int(values))


def _read_ticket(path: Path) -> Ticket | None:
    with open(path, "rb") as file:
        record = _parse(file.readline())
    if record is None or record.route != "header":
        return None
    header = json.loads(record.body)
    if header["format"] != FORMAT:
        raise UnreadableSpool(f"it has format {header['format']}, which needs a newer stepwatch")
    return Ticket(**header["ticket"])
