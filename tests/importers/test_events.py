"""Event files from the real writers, against TensorBoard's own reader."""

import gzip
import math
import random

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.scalar.metadata import create_summary_metadata
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_ndarray, make_tensor_proto
from torch.utils.tensorboard import SummaryWriter

from tests.importers.reading import read, read_all

START = 1767225600


def event_file(path, steps, start=START, tag="loss"):
    """A step a second."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        writer = RecordWriter(file)
        writer.write(Event(wall_time=start, file_version="brain.Event:2").SerializeToString())
        for second, step in enumerate(steps, 1):
            event = Event(wall_time=start + second, step=step)
            event.summary.value.add(tag=tag, simple_value=step / 4)
            writer.write(event.SerializeToString())
    return path


def test_every_value_is_tensorboards(tmp_path, server, command):
    noise, odd = random.Random(1), [math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-45, 3e38]
    with SummaryWriter(tmp_path) as writer:
        for step in [*range(300), 2**40]:
            writer.add_scalar("loss", noise.random(), step)
            writer.add_scalar("Größe/损失", odd[step % len(odd)], step)
            writer.add_scalar("tensor", noise.gauss(0, 9), step, new_style=True)
            writer.add_scalar("double", noise.random(), step, new_style=True, double_precision=True)
            writer.add_scalar("x" * 200, step, step)
        writer.add_histogram("weights", torch.arange(100.0), 1)
        writer.add_text("notes", "7", 1)
        writer.add_tensor("one number", torch.tensor([7.0]), 1)
    assert command(tmp_path, "--run", "events-exact", "--url", server.url).returncode == 0
    run, theirs = server.handle("events-exact"), EventAccumulator(str(tmp_path), {"tensors": 0}).Reload()
    tags = theirs.PluginTagToContent("scalars")
    assert sorted(run.get()["metrics"]) == sorted(tags)
    for tag in tags:
        ours, events = run.get("values", metric=tag), theirs.Tensors(tag)
        assert ours["step"] == [event.step for event in events]
        assert [repr(float(v)) for v in ours["value"]] == [
            repr(make_ndarray(e.tensor_proto).item()) for e in events
        ]
        assert ours["time"] == pytest.approx([event.wall_time for event in events], abs=0.00051, rel=0)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int32", "int64", "int8", "uint8"])
@pytest.mark.parametrize("packed", [False, True])
def test_tensors_of_each_type_with_metadata_only_at_first(tmp_path, dtype, packed):
    numbers = [3, 0, 100 if dtype == "uint8" else -100]
    with (tmp_path / "events").open("wb") as file:
        for step, number in enumerate(numbers):
            tensor = make_tensor_proto(np.array(0 if packed else number, dtype))
            if packed:
                tensor = type(tensor)(dtype=tensor.dtype, tensor_content=np.array(number, dtype).tobytes())
            event = Event(wall_time=START, step=step)
            event.summary.value.add(
                tag="loss", tensor=tensor, metadata=None if step else create_summary_metadata("", "")
            )
            RecordWriter(file).write(event.SerializeToString())
    assert read(tmp_path).values("loss") == list(enumerate(numbers))


def test_files_side_by_side_are_ranks_and_later_ones_restarts(tmp_path):
    for start, steps in [(START, range(1, 21)), (START + 100, range(21, 31))]:
        for process in (9, 10):
            event_file(
                tmp_path / f"events.out.tfevents.{start}.host.{process}.0", steps, start + process / 10
            )
    event_file(tmp_path / f"events.out.tfevents.{START + 5}.host.1.0", [5], START + 5, "val_loss")
    event_file(tmp_path / f"events.out.tfevents.{START + 50}.host.1.0", [], START + 50)
    run = read(tmp_path)
    assert [[len(run.values("loss", attempt, rank)) for rank in (0, 1)] for attempt in (0, 1)] == [
        [20, 20],
        [10, 10],
    ]
    assert run.values("val_loss", attempt=0, rank=0) == [(5, 1.25)]


def test_folders_of_splits_and_ranks_are_one_run_and_others_are_not(tmp_path):
    for folder in ("keras/train", "keras/validation", "titan/rank_0", "titan/rank_3", "test"):
        event_file(tmp_path / folder / "events.out.tfevents.1", [1, 2], tag="epoch_loss")
    keras, test, titan = read_all(tmp_path).values()
    assert (set(keras.series), set(test.series)) == ({"loss", "validation/epoch_loss"}, {"loss"})
    assert {place[:2] for place in titan.series["loss"]} == {(0, 0), (0, 3)}


def test_add_scalars_and_a_purge(tmp_path):
    with SummaryWriter(tmp_path / "a") as writer:
        writer.add_scalars("Loss", {"train": 2, "val": 3}, 1)
    run = read(tmp_path / "a")
    assert (run.values("loss"), run.values("Loss/val")) == ([(1, 2)], [(1, 3)])
    for first, purge in [(0, None), (2, 2)]:
        with SummaryWriter(tmp_path / "b", purge_step=purge) as writer:
            for step in range(first, 4):
                writer.add_scalar("lr", 1, step)
                writer.add_scalar("train/loss", first, step)
    run = read(tmp_path / "b")
    assert run.attempts() == run.attempts("lr") == [0, 0, 0, 0, 1, 1]


def test_damage_costs_only_the_damaged_records(tmp_path, write):
    whole = event_file(tmp_path / "whole/events", range(1, 11)).read_bytes()
    right = read(write(gzip.compress(whole), "zipped/events")).values("loss")
    assert len(right) == 10
    for place in range(len(whole) // 2, len(whole) // 2 + 45):
        run = read(write(whole[:place] + bytes([whole[place] ^ 16]) + whole[place + 1 :], "bent/events"))
        assert len(run.values("loss")) == 9
        assert set(run.values("loss")) < set(right)
        assert "damaged" in run.said
    torn = read(write(whole[:-3], "torn/events"))
    assert (torn.values("loss"), "cut short" in torn.said) == (right[:-1], True)
