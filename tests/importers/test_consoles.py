"""Each trainer's lines, as its own source prints them."""

import math
import re

import pytest

from tests.importers.reading import read

NEW_YEAR = 1767225600


def megatron(step, loss="2.500000E+00", prefix=""):
    return (
        f"{prefix} [2026-01-01 00:00:{step:02}] iteration {step:8d}/      30 | consumed samples:  80 |"
        " elapsed time per iteration (ms): 1500.0 | learning rate: 1.500000E-04 | global batch size:     8 |"
        f" lm loss: {loss} | grad norm: nan |"
        " number of skipped iterations:   0 | number of nan iterations:   0 |\n"
    )


def test_megatron(write):
    launch = "using world size: 8, data-parallel size: 8\n  seq_length ........ 2048\n" + "noise\n" * 400
    evaluation = " validation loss at iteration 2 | lm loss value: 3.0E+00 | lm loss PPL: 2.0E+01 | \n"
    run = read(
        write(launch + megatron(1) + megatron(2) + evaluation + launch + megatron(3) + megatron(4)[:190])
    )
    assert (run.attempts(), run.times()) == ([0, 0, 1], [NEW_YEAR + 1, NEW_YEAR + 2, NEW_YEAR + 3])
    assert [run.values(name)[0][1] for name in ("step_time", "samples", "tokens")] == [1.5, 8, 8 * 2048]
    assert run.values("lm loss validation", attempt=0) == [(2, 3)]
    assert math.isnan(run.values("grad_norm")[0][1])
    assert (run.plan["total_steps"], run.status) == (30, "imported")
    assert "cut short" in run.said


def test_lines_that_the_launcher_split_or_joined(write):
    prefix = "3: [default3]:"
    start, rest = megatron(1, prefix=prefix).split("500000E+00")
    text = (
        f"{start}\n0: other rank\n{prefix}500000E+00{rest}" + megatron(2, "2.0").rstrip() + megatron(3, "1.0")
    )
    run = read(write(text))
    assert (run.values("loss"), run.times()[2]) == ([(1, 2.5), (2, 2), (3, 1)], NEW_YEAR + 3)


def test_torchtitan(write):
    start = "[titan] 2026-01-01 00:00:0{},250 - root - INFO - "
    line = (
        "[rank{}]:"
        + start
        + "\x1b[31m{}step: {:2}  \x1b[32mloss: {:7.4f}  memory: 4.70GiB(14.97%)  tps: 3,220.0\n"
    )
    lines = [start + "Trainer is initialized with global batch size 16, sequence length 64, total steps 2\n"]
    lines += [line.format(rank, s, "", s, loss) for s in (1, 2) for rank, loss in [(0, -2), (1, 9 - s)]]
    run = read(write("".join([*lines, line.format(1, 3, "validate ", 2, 5)])))
    assert (run.values("loss"), run.values("val_loss")) == ([(1, 8), (2, 7)], [(2, 5)])
    assert (run.values("tokens"), run.values("tps")[0][1]) == ([(1, 1024), (2, 1024)], 3220)
    assert (run.times()[0], run.status) == (NEW_YEAR + 1.25, "finished")


NANOGPT = """Overriding: max_iters = 100
tokens per iteration will be: 16,384
step 0: train loss 4.3480, val loss 4.3422
iter 0: loss 4.3206, time 17491.39ms, mfu -100.00%
iter 10: loss 3.1820, time 100.00ms, mfu 10.41%
step 20: train loss 2.9000, val loss 3.0000
iter 20: loss nan, time 1100.00ms, mfu 9.41%
"""


def test_nanogpt_counts_an_evaluation_once(write):
    run = read(write(NANOGPT))
    assert run.values("loss")[:2] == [(0, 4.3206), (10, 3.182)]
    assert math.isnan(run.values("loss")[2][1])
    assert run.values("step_time")[1:] == [(10, 0.1), (20, pytest.approx(0.2))]
    assert (run.values("mfu")[0], run.values("tokens")[0], run.plan["total_steps"]) == (
        (10, 10.41),
        (0, 16384),
        100,
    )


def test_no_cut_of_the_last_line_changes_a_value(write):
    whole = NANOGPT + "iter 30: loss 2.8765, time 123.45ms, mfu 10.25%"
    right = read(write(whole)).series
    assert len(right["loss"]) == 4
    for end in range(len(NANOGPT), len(whole)):
        for name, series in read(write(whole[:end])).series.items():
            assert all(right[name][place] == series[place] for place in series if place[2] == 30)


def test_a_speedruns_running_time_gives_step_times(write):
    source = 'print0(f"step:{step}/{n} train_time:{ms:.0f}ms")\nwarmup_step:1/9 train_time:5ms\n'
    steps = [(1, 9000), (2, 9100), (3, 80), (4, 200)]
    text = "".join(f"step:{s}/4 train_loss:5.0 train_time:{ms}ms step_avg:nanms\n" for s, ms in steps)
    run = read(write(source + text + "step:4/4 val_loss:4.5 train_time:260ms step_avg:65.00ms\n"))
    assert (run.values("step_time"), run.values("val_loss")) == ([(2, 0.1), (4, 0.12)], [(4, 4.5)])
    assert run.status == "finished"


@pytest.mark.parametrize(
    "line",
    [
        "step    1/74 | loss 4.500000 (+nanz)| norm 1.5 (-0.25z)| lr 8e-07 | 250.00 ms | 29.2% bf16 MFU",
        "step    1/74: train loss 4.500000 (acc 4.5) (250.000000 ms, 16384 tok/s)",
        "step    1/74 | train loss 4.500000 | norm 1.5000 | lr 8.57e-07 | (250.00 ms | 16384 tok/s)",
        "step     1 | loss: 4.500000 | lr 6.0000e-04 | norm: 1.5000 | dt: 250.00ms | tok/sec: 16384.00",
        "step 1: train loss 4.500000 (took 250.000000 ms)",
    ],
)
def test_llmc_in_each_of_its_layouts(write, line):
    run = read(write(f"total_batch_size=4096\nval loss 5.0\nevaluating: 1/2\r{line}\nval loss 4.0\n"))
    assert [run.values(name) for name in ("loss", "step_time", "tokens")] == [
        [(1, 4.5)],
        [(1, 0.25)],
        [(1, 4096)],
    ]
    assert run.values("val_loss") == [(0, 5), (1, 4)]


def test_log_files_of_llmc_and_build_nanogpt(write):
    for text in ("s:0 tel:11.0\ns:0 trl:10.5 lr:0.000001 norm:15.37\n", "0 val 11.0\n0 train 10.5\n"):
        run = read(write(text))
        assert (run.values("loss"), run.values("val_loss")) == ([(0, 10.5)], [(0, 11)])


STATS = "loss={}, ppl=25.1, wps=8000, ups=2, wpb=4000, bsz=128, num_updates={}, lr=1e-05, gnorm=0.5, wall=50"
SUMMARIES = (
    "epoch 001 | valid on 'valid' subset | loss 4.4 | ppl 21 | num_updates 200\n"
    "epoch 001 | loss 4.6 | ppl 24 | num_updates 200 | lr 1e-05\n"
)


@pytest.mark.parametrize(
    "line",
    [
        "2026-01-01 00:00:00 | INFO | train_inner | epoch 001:    {0} / 400 {1}\n",
        "| epoch 001:    {0} / 400 {1}\n",
        "\repoch 001:  25%|██▌  | {0}/400 [00:50<02:30,  2.00it/s, {1}]" * 3 + "\r",
    ],
)
def test_fairseq_simple_and_tqdm(write, line):
    steps = "".join(line.format(step, STATS.format(loss, step)) for step, loss in [(100, 4.7), (200, 4.5)])
    run = read(write("Namespace(log_interval=100, max_epoch=0, max_update=400)\n" + steps + SUMMARIES))
    assert (run.values("loss"), run.values("valid_loss")) == ([(100, 4.7), (200, 4.5)], [(200, 4.4)])
    assert [run.values(name)[1][1] for name in ("epoch", "tokens", "samples")] == [0.5, 4000, 128]
    assert (run.plan["total_steps"], run.attempts()) == (400, [0, 0])


def test_fairseq_with_only_summaries_or_rounded_steps(write):
    assert read(write(SUMMARIES)).values("loss") == [(200, 4.6)]
    steps = [1_000_000, 1_000_025, 1_000_050]
    lines = [f'{{"epoch": 9, "update": 8.5, "loss": "2", "num_updates": "{step:g}"}}\n' for step in steps]
    run = read(write("".join(["{'log_interval': 25, 'max_update': 0}\n", *lines])))
    assert [step for step, _ in run.values("loss")] == steps


def test_a_pattern(write):
    text = "2026-01-01 00:00:01 it 1/2 l=0.5, took 20\nother\n2026-01-01 00:00:02 it 2/2 l=1e-05, took 30\n"
    pattern = r"it (?P<step>\d+)/(?P<total_steps>\d+) l=(?P<loss>[\d.]+).*took (?P<step_time_ms>\d+)"
    run = read(write(text), pattern=re.compile(pattern))
    assert (run.values("loss"), run.values("step_time")) == ([(1, 0.5), (2, 1e-5)], [(1, 0.02), (2, 0.03)])
    assert (run.times(), run.status) == ([NEW_YEAR + 1, NEW_YEAR + 2], "finished")


def test_a_pattern_on_a_progress_bar(write):
    bar = "".join(
        f"\r{step}/9 loss={loss}" for step, loss in [(1, 3), (1, 3), (2, 3), (2, 2), (3, 2), (3, 1)]
    )
    run = read(write(bar + "\n"), pattern=re.compile(r"(?P<step>\d+)/9 loss=(?P<loss>\S+)"))
    assert (run.values("loss"), run.attempts()) == ([(1, 3), (2, 2), (3, 1)], [0, 0, 0])
