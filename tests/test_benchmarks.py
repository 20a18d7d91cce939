"""Each benchmark runs to its table, at a tiny size."""

import importlib
import os
import re
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import keras
import numpy as np
import pytest
from helpers import BACKEND, ROOT, once, only_on

NUMBER = r"\**\d[\d.,e+-]*\**"
on_jax = only_on("jax")
FEW_DIRTY_CASES = {
    "BATCH_SIZES": [64],
    "NORMALIZES": [False],
    "SHARES": [0.01],
    "SEEDS": 2,
}


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    """Benchmarks set variables when they are imported, and run from the root."""
    monkeypatch.chdir(ROOT)
    with mock.patch.dict(os.environ):
        yield


def load(name):
    return importlib.import_module(f"benchmarks.{name}")


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments, **constants):
        """Return what a benchmark prints, with these of its globals replaced."""
        for constant, value in constants.items():
            monkeypatch.setattr(load(name), constant, value)
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
        load(name).main()
        return capsys.readouterr().out

    return run


@pytest.fixture
def tiny_shapes():
    shapes = load("speed.cases").SHAPES
    with mock.patch.dict(shapes, {name: [(4, 3), (3,)] * 5 for name in shapes}):
        yield


def tiny(task):
    return task._replace(steps=3, seeds=2)


@pytest.mark.slow
def test_the_step_benchmark(run, tiny_shapes, monkeypatch, tmp_path):
    step, parts = load("speed.step"), load("speed.parts")
    interleaved = parts.interleaved
    monkeypatch.setattr(parts, "interleaved", lambda s, _, *t: interleaved(s, 1, *t))
    chosen = [name for name in step.PARTS if name not in ("sparse", "fit", "compiling")]

    def in_this_process(part, backend):
        return getattr(parts, part)(*step.PARTS[part][1][0])

    arguments = "--backends", BACKEND, "--chart", tmp_path / "step.png", "--parts"
    text = run("speed.step", *arguments, *chosen, measure=in_this_process)
    assert text.count(f"| {BACKEND} |") == len(chosen)
    assert re.search(rf"\| limit of ClipAdam \| {NUMBER} \|", text)
    assert (tmp_path / "step.png").exists()


@once
@pytest.mark.slow
def test_the_step_benchmark_starts_a_process_for_a_part(run):
    parts = {"compiling": ("First step", [["ClipAdam", "2"]])}
    text = run("speed.step", "--backends", "jax", PARTS=parts)
    assert re.search(rf"\| ClipAdam, 2 \| {NUMBER} \|", text)


@once
@pytest.mark.parametrize("fails", [None, "tests", "steps", "fit"])
def test_the_device_benchmark_prints_one_table_and_says_what_failed(fails, run, capsys):
    def measure(part, name=None, *_):
        fit = [2.0, 100.0] if name == "Keras Adam" else [3.0, 50.0]
        steps = {"Keras Adam, global": 4.0, "ClipAdam": 5.0}
        results = {"setting": ["other", "a GPU"], "steps": steps, "fit": fit}
        return None if part == fails else results[part]

    with pytest.raises(SystemExit) as stop:
        run("speed.device", check=lambda *_: (fails != "tests", ""), measure=measure)
    assert stop.value.code == (fails is not None)
    text = capsys.readouterr().out
    assert os.environ["KERAS_BACKEND"] == "other"
    assert text.count("|---|---|---|") == 1
    assert ("| Step of ClipAdam | 5.0 ms (1.25) |" in text) == (fails != "steps")
    assert ("ClipRows | 3.0 ms (1.50) | 50.0 MB (0.50) |" in text) == (fails != "fit")


@once
def test_the_device_benchmark_times_real_steps():
    parts = load("speed.device_parts")
    assert parts.setting()[0] == BACKEND
    times = parts.steps("tiny")
    assert min(times["Keras Adam, global"], times["ClipAdam"]) > 0


@once
@pytest.mark.slow
def test_the_device_benchmark_runs_tests():
    has_passed, summary = load("speed.device").check("tests/test_schedules.py", "", "")
    assert has_passed
    assert re.match(r"\d+ passed", summary)


@once
@pytest.mark.slow
def test_the_device_benchmark_fails_a_check_that_finds_no_test():
    has_passed, summary = load("speed.device").check(
        "tests/test_schedules.py", "", "zz"
    )
    assert not has_passed
    assert "deselected" in summary


@once
@pytest.mark.slow
def test_the_diagnostics_benchmark(run):
    dense_net = load("speed.diagnostics").dense_net
    arguments = "--parts", "dense", "normalized"
    text = run(
        "speed.diagnostics", *arguments, dense_net=lambda _, **kw: dense_net(64, **kw)
    )
    assert re.search(rf"gradient_outliers takes {NUMBER} epochs", text)
    assert re.search(rf"guard {NUMBER} monitor {NUMBER} unprotected {NUMBER}", text)


@once
def test_the_benchmark_of_what_clip_rows_costs(run):
    def tiny_net():
        return *load("speed.diagnostics").dense_net(64), 32

    text = run(
        "speed.rows",
        MODELS={"dense": tiny_net},
        ROUNDS=1,
        in_a_fresh_process=lambda function, *arguments: function(*arguments),
    )
    assert re.search(rf"dense: {NUMBER} times an epoch of \d+ ms, and {NUMBER} ", text)


@once
@pytest.mark.slow
def test_the_search_benchmark(run):
    text = run(
        "speed.search",
        *("--models", 3),
        _X=load("speed.search")._X[:64],
        in_a_fresh_process=lambda function, *arguments: function(*arguments),
    )
    assert re.search(rf"monitor \| \d+ \| \d+ \| {NUMBER} {NUMBER} \|", text)


@once
def test_the_memory_benchmark(run):
    def tiny_backbone():
        names = "token_ids", "segment_ids", "padding_mask"
        inputs = {name: keras.Input((64,), name=name) for name in names}
        pooled = keras.layers.Dense(64)(sum(inputs.values()))
        return keras.Model(inputs, {"pooled_output": pooled})

    text = run(
        "speed.memory",
        backbone=lambda _: tiny_backbone,
        in_a_fresh_process=lambda function, *arguments: function(*arguments),
    )
    assert re.search(r"\| Keras Adam \| 200\.\d+% \| [\d,]+ \|", text)
    assert re.search(r"\| ClipRAdaGradD, factored \| \d\.\d+% \|", text)


@on_jax
@pytest.mark.slow
def test_the_benchmark_of_dirty_rows(run, tmp_path):
    tasks, plot = load("rows.data").TASKS, tmp_path / "plot.png"
    digits = tasks["optdigits"]._replace(epochs=0)
    x = np.random.default_rng(0).standard_cauchy((2, 200, 1)).astype("float32")
    split = load("networks.data").Split(*(load("networks.data").Rows(a, a) for a in x))
    tiny = digits._replace(load=lambda: split, form="events", classes=0)
    with mock.patch.dict(tasks, {"optdigits": digits, "tiny": tiny}, clear=True):
        text = run(
            "rows.dirty",
            *("--out", tmp_path, "--plot", plot, "--methods", "ClipRows", "auto"),
            **FEW_DIRTY_CASES,
            EVENT_SEEDS=2,
            in_parallel=map,
        )
    assert re.search(
        r"the signal: their loss\n.*ratio.*\n.*\ntiny +64 +False +\d", text
    )
    assert re.search(
        r"Share of dirty cells that pass\n.*ClipRows\noptdigits +1\n", text
    )
    assert plot.read_bytes().startswith(b"\x89PNG")


@on_jax
@pytest.mark.slow
def test_the_benchmarks_of_raw_rows(run, tmp_path):
    packaged, rng = load("networks.data"), np.random.default_rng(0)
    x = rng.normal(size=(2, 200, 2)).astype("float32")
    split = packaged.Split(*(packaged.Rows(a, a[:, :1].copy()) for a in x))
    tasks = load("rows.data").TASKS
    tiny = tasks["flights"]._replace(load=lambda: split, epochs=0)
    with mock.patch.dict(tasks, {"tiny": tiny}, clear=True):
        text = run(
            "rows.dirty",
            *("--out", tmp_path, "--methods", "auto", "layer"),
            **FEW_DIRTY_CASES,
            in_parallel=map,
        )
    assert re.search(r"fitted on the dirty rows.*\n.*layer\n(.*\n)*clean +1\n", text)

    x[:, ::5, 1] = np.nan
    gappy = load("rows.gappy_data")
    tasks = {"tiny": gappy.Task(lambda: split, False)}
    with mock.patch.dict(gappy.TASKS, tasks):
        text = run(
            "rows.gaps", "--out", tmp_path, TASKS=tasks, SEEDS=2, in_parallel=map
        )
    assert re.search(rf"standard error\n(.*\n){{3}}tiny( +{NUMBER}){{6}}\n", text)
    assert re.search(r"NaN predictions\n(.*\n)*raw +0\n", text)


@on_jax
def test_the_networks_benchmark(run, tmp_path):
    compare = load("networks.compare")
    name, make = next(iter(compare.HAZARDS.items()))
    tasks, peers = {name: lambda: tiny(make())}, {"ZClip": compare.OTHERS["ZClip"]}
    text = run(
        "networks.compare",
        *("--out", tmp_path),
        TASKS=tasks,
        BASELINES={compare.LEVEL_ONE: compare.BASELINES[compare.LEVEL_ONE]},
        TABLES=[(peers, tasks, compare.report.tuned)],
        ProcessPoolExecutor=lambda *_: ThreadPoolExecutor(1),
    )
    assert re.search(rf"\| {re.escape(name)} \| {NUMBER} \|", text)


@on_jax
@pytest.mark.slow
def test_the_benchmark_of_the_rate_cap(run, tmp_path):
    task = tiny(load("rates.growing").raw_linear(2, 1.0))
    tasks = {"small": lambda: task, "large": lambda: task}
    text = run(
        "rates.compare",
        *("--out", tmp_path, "--chart", tmp_path / "rates.png"),
        TASKS=tasks,
        NETWORKS={"small"},
        LARGE={"large"},
        ProcessPoolExecutor=lambda *_: ThreadPoolExecutor(1),
    )
    assert len(re.findall(rf"\| small \| {NUMBER}", text)) == 3
    assert len(re.findall(rf"\| large \| {NUMBER}", text)) == 2
    assert (tmp_path / "rates.png").read_bytes().startswith(b"\x89PNG")


@once
def test_the_benchmark_of_what_the_rate_cap_costs(run):
    text = run("speed.rate_cap", MODELS={"tiny": ([(3, 2)], 1)})
    assert re.search(rf"tiny, Clipped\(Adam\): {NUMBER} times {NUMBER} ms", text)


@on_jax
def test_the_synthetic_benchmark(run):
    text = run(
        "levels.synthetic",
        *("--seeds", 2),
        PROBLEMS={"skewed": load("levels.problems").PROBLEMS["skewed"]},
        CONTENDERS={"AutoClip": load("levels.rules").AUTOCLIP},
        RATES=[1.0],
        LEVELS=np.ones(1),
    )
    assert re.search(rf"\| skewed \| 1, 1 \| {NUMBER} \|", text)


@on_jax
def test_the_shocks_benchmark(run):
    shocks = load("levels.shocks")
    adding, cases = shocks.adding, shocks.cases
    text = run(
        "levels.shocks",
        **dict.fromkeys(["SEEDS", "STABLE_SEEDS", "UNSTABLE_SEEDS"], 1),
        adding=lambda gain: tiny(adding(gain)),
        cases=lambda: list(cases())[-1:],
    )
    assert re.search(rf"\| Tiny first gradient.* \| {NUMBER} \|", text)


@on_jax
def test_the_rates_benchmark(run):
    sizes = {"STEPS": 10, "SEEDS": 1, "conv": load("defaults.rates").dense}
    text = run("defaults.rates", "ClipSGD", "--times", 1, **sizes)
    assert re.search(rf"\| `ClipSGD` \| 0.1 \| ( \| {NUMBER}){{3}} \|", text)


@on_jax
def test_the_hazards_benchmark(run):
    last_step = load("defaults.hazards").last_step
    text = run("defaults.hazards", last_step=lambda o, g: last_step(o, g[-2:]))
    assert len(re.findall(rf"(?m)^Clip.*: {NUMBER}$", text)) == 9


@once
def test_the_outliers_benchmark(run):
    x = np.random.default_rng(0).normal(size=(64, 3)).astype("float32")
    rows = load("networks.data").Rows(x, x[:, :1].copy())
    text = run("rows.outliers", TASKS={"tiny": lambda: rows}, SEEDS=[0], EPOCHS=1)
    # The first column counts the four rows with a NaN.
    assert re.search(r"tiny +gradient +4.0", text)
