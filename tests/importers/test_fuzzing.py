"""Whatever the bytes, an import is refused with a cause or sends only what the server accepts."""

import contextlib
import csv
import gzip
import io
import json
import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.summary.writer.record_writer import RecordWriter

from stepwatch.importers.log import Unreadable
from tests.importers.reading import read, read_all
from tests.importers.test_consoles import NANOGPT, STATS, SUMMARIES, megatron

SEEDS = [
    megatron(1) + megatron(2) + " validation loss at iteration 2 | lm loss value: 3.0E+00 | \n",
    NANOGPT,
    f"Namespace(log_interval=100, max_epoch=3)\nepoch 001:  100 / 400 {STATS.format(4, 100)}\n{SUMMARIES}",
    '{"epoch": 9, "update": 8.5, "loss": "2", "ups": "3", "num_updates": "1e+06"}\n',
    "Trainer is initialized with global batch size 8, sequence length 4, total steps 2\n"
    "[rank1]:2026-01-01 00:00:00,1 step:  1  loss:  9.0  memory:  5.3GiB(11.3%)  tps: 1,406\n",
    "step:1/4 train_loss:5.0 train_time:90ms step_avg:nanms\nstep:2/4 val_loss:4.0 train_time:190ms\n",
    "total_batch_size=64\nval loss 5.0\nstep 1/7 | loss 4.5 (+nanz)| norm 1.5 (-0.2z)| 250.0 ms\n",
    "s:0 tel:2.0\ns:0 trl:1.0 lr:0.1\n",
    "epoch,step,rank,time,loss,tokens\n0,1,0,5,0.5,10\n0,2,0,9,0.4,20\n1,1,0,14,0.3,30\n1,2,0,19,0.2,40\n",
    "epoch;time;train/box_loss;lr/pg0\n1;80,5;1,5;0,1\n2;150;1;0,1\n",
    '"Step","a - loss","a - loss__MIN","b - loss"\n"1","2.5","2.5",""\n"2","2","2","3"\n',
    "run,metric,value,step,timestamp\na,loss,1,1,1767225600000\na,lr,2,1,2026-01-01T00:00:00Z\n",
    "timestamp, index, uuid, memory.used [MiB], power.draw [W], clocks_event_reasons.active\n"
    "2026/01/01 00:00:00.000, 0, GPU-1, 2 MiB, 7.5 W, 0x04\n"
    "2026/01/01 00:00:01.000, 0, GPU-1, 3 MiB, 8 W, 0x00\n",
    '{"step": 1, "split": "train", "m": {"loss": 2}, "total_steps": 9, "elapsed": "0:00:01"}\n' * 2,
    '{\n"global_step": 2,\n"log_history": [\n'
    '{"step": 1, "loss": 2.0},\n{"step": 2, "loss": 1}\n],\n"max_steps": 2\n}',
]
PIECES = [
    *"\n\r\0,;\t\"'{}[]|:/-. 0٣²é",
    "nan",
    "-inf",
    "1e999",
    "9" * 30,
    "\x1b[",
    "time",
    "step",
    "\\ud800",
    "\0" * 20,
]
CUTS = st.tuples(st.floats(0, 1), st.integers(0, 12), st.sampled_from(["", *PIECES]))


@contextlib.contextmanager
def saved(content):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "log")).write_bytes(content)
        yield path


def survives(content):
    with saved(content) as path:
        try:
            read_all(path)
        except Unreadable as error:
            assert str(error).startswith(str(path.parent))


@settings(max_examples=800)
@given(st.sampled_from(SEEDS), st.lists(CUTS, min_size=1, max_size=4))
def test_bent_logs(text, cuts):
    for share, length, piece in cuts:
        place = int(share * len(text))
        text = text[:place] + piece + text[place + length :]
    survives(text.encode())


@given(st.binary(max_size=200), st.sampled_from([b"", b"\xff\xfe", b"\x1f\x8b\x08", b"step,loss\n1,"]))
def test_any_bytes(content, start):
    survives(start + content)


NAMES = (
    st.sampled_from(["step", "loss", "epoch", "time", "rank", "value", "name", "run", "tokens"]) | st.text()
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=4,
)


@given(st.lists(st.dictionaries(NAMES, JSON, max_size=4), max_size=5))
def test_any_json(records):
    survives("".join(json.dumps({"step": step} | each) + "\n" for step, each in enumerate(records)).encode())


@settings(max_examples=400)
@given(st.lists(st.tuples(st.integers(0, 27), st.integers(0, 255)), min_size=1, max_size=3))
def test_bent_events_with_right_checksums(changes):
    event = b"\x09\0\0\0\0\0\x55\xda\x41\x10\x05\x2a\x0d\x0a\x0b\x0a\x04loss\x15\0\0\x80\x3f\0\0"
    bent = bytearray(event)
    for place, byte in changes:
        bent[place] = byte
    writer = RecordWriter(file := io.BytesIO())
    for record in (event[:-2], bytes(bent[:-2]), bytes(bent)):
        writer.write(record)
    survives(file.getvalue())


@settings(max_examples=200)
@given(
    st.lists(st.floats(allow_nan=False), min_size=1, max_size=20),
    st.sampled_from([",.", ";.", ";,", "\t."]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.booleans(),
)
def test_any_table_comes_back_exactly(losses, marks, end, encoding, quoting, zipped):
    writer = csv.writer(text := io.StringIO(), delimiter=marks[0], lineterminator=end, quoting=quoting)
    writer.writerows([("step", "loss"), *((i, repr(x).replace(".", marks[1])) for i, x in enumerate(losses))])
    content = text.getvalue().encode(encoding)
    with saved(gzip.compress(content) if zipped else content) as path:
        assert read(path).values("loss") == list(enumerate(losses))
