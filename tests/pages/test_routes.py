"""The routes behind the pages, without a browser."""

import re
from typing import get_args

import pytest

from stepwatch.figures import CHARTS
from stepwatch.server.pages.plotly_bundle import PLOTLY, trimmed
from stepwatch.server.pages.run import Panel
from tests.pages.tab import page_of

HUGE = 1.7e308


def odd_runs(server):
    empty, wild, untimed = (
        server.run(),
        server.run(async_sgd={}, training={"gradient_clipping": 1}),
        server.run(),
    )
    names = ("loss", "samples", "step_time", "forward_time", "staleness", "grad_norm", "gradient_bytes_sent")
    for rank in (0, 2**20):
        values = enumerate([HUGE, -HUGE, "NaN", 0, 5e-324, "Infinity", HUGE])
        wild.log([{"step": 2**53 - 6 + at} | dict.fromkeys(names, value) for at, value in values], rank=rank)
    wild.post("gpu", {"node": "a", "readings": [{"index": 0, "power_w": 1e300, "throttle_reasons": 2**40}]})
    wild.post("gpu", {"node": "b", "readings": [{"index": 0}]})
    wild.post("events", {"kind": "note", "time": None})
    untimed.log([{"step": step, "time": None, "loss": -step} for step in range(80)])
    untimed.post("heartbeat", {"attempt": 1})
    return empty, wild, untimed


def test_every_piece_renders_for_odd_runs(any_server):
    runs = odd_runs(any_server)
    views = ("x=step", "x=time&log=1&zoom=step_1_5", "x=elapsed&zoom=elapsed_1_5")
    charts = [f"charts/{name}?metric=loss&rank=0&{view}" for name in CHARTS for view in views]
    pieces = [*charts, "charts/gpu?node=a&metric=power_w", *(f"panels/{name}" for name in get_args(Panel))]
    paths = [f"/ui/runs/{run.id}/{piece}" for run in runs for piece in pieces]
    paths += [*map(page_of, runs), f"/ui/runs/{runs[1].id}/report", "/?page=99&sort=x&status=%00"]
    all_three = "&".join(f"run={run.id}" for run in runs)
    paths += [f"/ui/compare/panels/{name}?{all_three}" for name in ("figures", "reach", "config", "metrics")]
    paths += [f"/ui/compare/charts/{name}?{all_three}&{v}" for name in ("loss", "throughput") for v in views]
    assert [path for path in paths if any_server.http.get(path).status_code != 200] == [], any_server.log[
        -3000:
    ]


@pytest.mark.parametrize("query", ["points=100000", "zoom=step_5_1", "zoom=step_nan_1", "smooth=1", "x=y"])
def test_parameters_are_bounded(server, healthy, query):
    reply = server.http.get(f"/ui/runs/{healthy.id}/charts/loss?{query}")
    assert (reply.status_code, query.partition("=")[0] in reply.json()["detail"]) == (422, True)


def test_plotly_is_served_compressed_and_cached(server, healthy):
    (path,) = re.findall(r'src="(/static/plotly[^"]+)"', server.http.get(page_of(healthy)).text)
    reply = server.http.get(path)
    assert "plotly.js v" in reply.text[:100] and reply.num_bytes_downloaded < len(reply.content) / 2
    assert len(reply.content) < 1.5e6, "this bundle is not trimmed, so pages start slowly"
    assert "this, (() => {" in reply.text[:500], "this bundle is parsed twice"
    assert "Licensed under the MIT license" in reply.text and "Bundled license information" in reply.text
    assert "immutable" in reply.headers["cache-control"]
    assert server.http.get(path, headers={"Accept-Encoding": "identity"}).content == reply.content


@pytest.mark.parametrize("landmark", ['name:"heatmap"', ".register(["])
def test_a_bundle_that_is_laid_out_otherwise_is_left_whole(landmark):
    bundle = PLOTLY.read_text("utf-8").replace(landmark, landmark.upper())
    assert len(trimmed(bundle)) == len(bundle)


def test_a_wrong_address_gets_a_page_in_a_browser_and_json_otherwise(server):
    browser = {"Accept": "text/html"}
    reply = server.http.get("/nowhere", headers=browser)
    assert reply.status_code == 404 and "<h1>No such page</h1>" in reply.text
    for other in (server.http.get("/nowhere"), server.http.get("/api/v1/nowhere", headers=browser)):
        assert (other.status_code, other.json()) == (404, {"detail": "Not Found"})


def test_only_a_run_with_a_step_gets_a_tick(server):
    run = server.run()
    verdict = f"/ui/runs/{run.id}/panels/verdict?fresh=true"
    assert 'class="sign info"' in server.http.get(verdict).text
    run.log([{"step": 0, "loss": 1}])
    assert 'class="sign ok"' in server.http.get(verdict).text
