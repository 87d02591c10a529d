import copy
import dataclasses
import pickle

import numpy as np
import pytest

from stepwatch import AsyncConfig, DistributedConfig, TrainingConfig


def test_defaults_are_the_contracts_and_are_not_declared():
    assert dataclasses.astuple(TrainingConfig()) == (0.1, 42, None)
    assert dataclasses.astuple(DistributedConfig()) == ("DataParallel", 1, 1, False, None, 0)
    assert dataclasses.astuple(AsyncConfig()) == (10, 0.9, True, 1, False, 0.1)
    assert TrainingConfig().declared() == {}
    assert TrainingConfig(0.1, seed=42).declared() == {"default_compression_ratio": 0.1, "seed": 42}


def test_builders_leave_the_original_as_it_was():
    first = TrainingConfig().with_seed(np.int64(7))
    second = first.with_gradient_clipping(1.0).with_compression_ratio(0.5)
    assert first.declared() == {"seed": 7}
    assert type(first.seed) is int
    assert second == TrainingConfig(0.5, 7, 1.0)
    assert pickle.loads(pickle.dumps(first)).declared() == copy.deepcopy(first).declared() == {"seed": 7}
    with pytest.raises(dataclasses.FrozenInstanceError):
        first.seed = 8


@pytest.mark.parametrize(
    ("make", "field"),
    [
        (lambda: TrainingConfig().with_compression_ratio(0), "default_compression_ratio"),
        (lambda: TrainingConfig().with_gradient_clipping(float("nan")), "gradient_clipping"),
        (lambda: DistributedConfig(num_workers=2, rank=2), "rank"),
        (lambda: DistributedConfig("Hybrid", 4), "replica_size"),
        (lambda: AsyncConfig(staleness_penalty=1.5), "staleness_penalty"),
    ],
)
def test_a_wrong_field_is_named(make, field):
    with pytest.raises(ValueError, match=field):
        make()


def test_from_env(monkeypatch):
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "8")
    config = DistributedConfig.from_env(grad_accumulation_steps=4)
    assert config.declared() == {"grad_accumulation_steps": 4, "num_workers": 8, "rank": 3}


def test_stale_updates_are_scaled_and_then_skipped():
    bounded = AsyncConfig(max_staleness=2, staleness_penalty=0.5)
    assert [bounded.lr_scale(staleness) for staleness in range(4)] == [1, 0.5, 0.25, 0]
    assert [bounded.should_skip(staleness) for staleness in (2, 3)] == [False, True]
    assert AsyncConfig(2, 0.5, bounded_staleness=False).lr_scale(3) == 0.125
