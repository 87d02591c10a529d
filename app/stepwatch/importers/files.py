"""Tells a file's format by its content, and feeds the file to that format's reader."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from stepwatch.importers.formats import Reader, events, json_lines, nvidia_smi, trainer_state
from stepwatch.importers.formats.console import Console, Dialect
from stepwatch.importers.formats.delimited import find_layout, is_only_a_header
from stepwatch.importers.formats.fairseq import Fairseq
from stepwatch.importers.formats.llmc import LlmC, LlmCFile
from stepwatch.importers.formats.megatron import Megatron
from stepwatch.importers.formats.nanogpt import BuildNanoGpt, NanoGpt
from stepwatch.importers.formats.pattern import UserPattern
from stepwatch.importers.formats.speedrun import Speedrun
from stepwatch.importers.formats.table import Table
from stepwatch.importers.formats.torchtitan import Torchtitan
from stepwatch.importers.lines import Blocks, Line, Lines
from stepwatch.importers.log import Log, NotALog, Unreadable
from stepwatch.importers.roles import is_header

DIALECTS: tuple[type[Dialect], ...] = (Megatron, Torchtitan, NanoGpt, Speedrun, LlmC, LlmCFile, Fairseq)
_HEAD_LINES = 300
_SEARCHED_BYTES = 32 * 2**20  # For a first step line, in a file that was found in a folder.
_SEARCHED_CHARACTERS = 4000  # Of each line.


def _dialect(line: Line) -> type[Dialect] | None:
    text = line.text[:_SEARCHED_CHARACTERS]
    return next((dialect for dialect in DIALECTS if dialect.STEP_LINE.search(text)), None)


class LogFile:
    def __init__(self, log: Log, named: bool) -> None:
        self.log, self.named = log, named
        self.blocks = Blocks(log.path)
        self._events: events.Events | None = None
        self._text: tuple[Lines, Reader] | None = None

    def read(self, advance: Callable[[int], None]) -> None:
        """Everything that is new. Unless the file is followed, that is the end of it."""
        with self._blamed():
            if self._events is None and self._text is None:
                self._detect()
            for block in self.blocks.read(advance):
                if self._events:
                    self._events.feed(block)
                elif self._text:
                    self._feed(self._text[0].feed(block))
            self._pause() if self.log.options.follow else self.finish()

    def finish(self) -> None:
        with self._blamed():
            if self._events:
                self._events.finish()
            elif self._text:
                self._feed(self._text[0].finish())
                self._text[1].pause()
                self._text[1].finish()
            if self.blocks.cut_short:
                self.log.notes.add("the gzip data is cut short: read it as far as it goes")
            self._flush()

    def _pause(self) -> None:
        if self._text:
            self._text[1].pause()
        self._flush()

    def _flush(self) -> None:
        for track in self.log.tracks.values():
            track.flush()

    def _feed(self, lines: Iterator[Line]) -> None:
        assert self._text
        feed = self._text[1].feed
        for line in lines:
            if line.text and not line.text.isspace():
                feed(line)

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except Unreadable as error:
            error.path = self.log.path
            raise
        except OSError as error:
            kind = Unreadable if self.blocks.offset else NotALog
            raise kind(f"Cannot read it: {error.strerror}.", path=self.log.path) from None

    def _detect(self) -> None:
        blocks = Blocks(self.log.path)
        pieces = blocks.read(lambda _: None)
        start = next(pieces, b"")
        if events.recognises(start):
            self._events = events.Events(self.log)
            return
        splitter = Lines(self.log, start)

        def lines() -> Iterator[Line]:
            for block in itertools.chain([start], pieces):
                yield from splitter.feed(block)
                if blocks.offset > _SEARCHED_BYTES and not self.named:
                    return
            if not self.log.options.follow:
                yield from splitter.finish()

        reader = self._text_reader(line for line in lines() if line.text.strip())
        self._text = Lines(self.log, start), reader

    def _text_reader(self, lines: Iterator[Line]) -> Reader:
        log, pattern = self.log, self.log.options.pattern
        head = list(itertools.islice(lines, _HEAD_LINES))
        if not head:
            raise NotALog("It is empty.")
        if layout := find_layout(head, nvidia_smi.is_header):
            return nvidia_smi.NvidiaSmi(log, layout)
        if pattern is not None:
            if any(pattern.search(line.text) for line in itertools.chain(head, lines)):
                return Console(log, UserPattern(log, pattern))
            raise NotALog("No line matches --pattern.")
        if dialect := next(filter(None, map(_dialect, head)), None):
            return Console(log, dialect(log))
        if trainer_state.recognises(head):
            return trainer_state.TrainerState(log, head)
        if json_lines.recognises(head):
            return json_lines.JsonLines(log, head)
        if layout := find_layout(head, lambda names: is_header(names, log.options.step)):
            return Table(log, layout)
        if BuildNanoGpt.STEP_LINE.search(head[0].text):  # Later in a file, such a line could be any table's.
            return Console(log, BuildNanoGpt(log))
        if is_only_a_header(head, lambda names: is_header(names, None) or nvidia_smi.is_header(names)):
            raise NotALog("It has a header, but no rows.", head[0].number)
        nvidia_smi.refuse_if_headless(head)
        if dialect := next(filter(None, map(_dialect, lines)), None):
            return Console(log, dialect(log))
        raise NotALog(
            "No known format begins here, and no later line is a step of a known trainer. A table needs a "
            "header with a step, an epoch or a loss (or --step), and a row. For other text, use --pattern.",
            head[0].number,
        )
