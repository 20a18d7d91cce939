"""On PyTorch, an accelerator is waited for once a step, and gets few kernels."""

import re
from importlib.resources import files

import keras
import numpy as np
import pytest
from helpers import assert_close, dirty, make, module_needs, problem, reference, train
from helpers.accelerators import OPTIMIZERS, eventful, pretend

from keras_clipada import ClipAdam, Clipped, ClipRows, ClipSGD, RelativeClipLevel

torch = module_needs("torch")
aten = torch.ops.aten


@pytest.fixture(autouse=True)
def _on_an_accelerator(monkeypatch):
    pretend(monkeypatch)


class Kernels(torch.utils._python_dispatch.TorchDispatchMode):
    """Lists the operations that are run, apart from views, which launch nothing."""

    def __init__(self):
        super().__init__()
        self.run, self.shapes, self.dtypes, self.uploads = [], [], set(), 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.uploads += operation is aten.lift_fresh.default
        if not operation.is_view:
            self.run.append(operation)
            self.shapes.append(getattr(result, "shape", None))
            self.dtypes.add(getattr(result, "dtype", None))
        return result


class Reads(torch.overrides.TorchFunctionMode):
    """Counts the calls that bring a tensor's values to Python."""

    NAMES = "tolist item numpy cpu __bool__ __float__ __int__ __index__ __array__"
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in self.NAMES.split()
        return function(*args, **kwargs or {})


def watch(optimizer, count=200, dtype="float32", last=1.0, before=4):
    """Return the `Kernels` and the reads of a clipped step, once a level is found."""
    variables = [keras.Variable("ones", (3, 2), dtype) for _ in range(count)]
    gradients = [v.value.detach() * (i + 1) for i, v in enumerate(variables)]
    for _ in range(before):
        optimizer.apply(gradients, variables)
    gradients = [2 * last * g for g in gradients]
    with Kernels() as kernels, Reads() as reads:
        optimizer.apply(gradients, variables)
    assert aten._local_scalar_dense.default not in kernels.run
    return kernels, reads.count


EACH = OPTIMIZERS | {
    "relative": lambda: ClipAdam(clip_level=RelativeClipLevel(0.1)),
    "variable": lambda: ClipSGD(clip_level=keras.Variable(1.0), clip_mode="coordinate"),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", EACH)
def test_a_step_reads_once_and_its_kernels_do_not_grow_with_the_variables(name, dtype):
    few, _ = watch(EACH[name](), 4, dtype)
    many, reads = watch(EACH[name](), 200, dtype)
    assert reads == 1
    assert many.run == few.run
    assert len(many.run) < 260


def test_a_check_of_the_rate_cap_adds_no_read_and_no_upload():
    few, _ = watch(EACH["capped"](), 4, before=10)
    many, reads = watch(EACH["capped"](), 200, before=10)
    # Older releases of Keras upload the 1 that they add to their count.
    uncapped, _ = watch(ClipAdam(1.0), 200, before=10)
    assert (reads, many.uploads) == (1, uncapped.uploads)
    assert many.run == few.run


def test_the_rate_cap_adds_no_read_to_a_wrapped_optimizer():
    def reads(**options):
        return watch(Clipped(keras.optimizers.AdamW(1.0), **options), before=10)[1]

    assert reads(rate_cap="auto") == reads()


@pytest.mark.parametrize("name", [name for name in EACH if "Clipped" not in name])
def test_a_step_copies_no_more_to_the_device_than_keras_own_count(name):
    count = keras.Variable(0, trainable=False)
    with Kernels() as counting:
        count.assign_add(1)
    assert watch(EACH[name](), 4)[0].uploads == counting.uploads


def test_clipping_by_unit_reads_once():
    assert watch(ClipAdam(clip_mode="unit"), 4)[1] == 1


@pytest.mark.parametrize("last", [1e30, np.nan])
def test_a_norm_that_does_not_fit_costs_a_second_read(last):
    few, many = (watch(ClipAdam(), count, last=last) for count in (4, 200))
    assert (many[0].run, many[1]) == (few[0].run, 2)


def test_accumulation_also_reads_whether_the_window_is_full():
    few, many = (watch(ClipAdam(gradient_accumulation_steps=5), n) for n in (4, 200))
    assert (many[0].run, many[1]) == (few[0].run, 2)


def test_the_counts_would_notice_a_loop_over_the_variables():
    few, many = (watch(keras.optimizers.Adam(clipnorm=1.0), n)[0] for n in (4, 8))
    assert len(many.run) > len(few.run)
    with Reads() as reads:
        assert all(torch.ones(3))
    assert reads.count == 3


def test_a_nan_and_a_spike_follow_the_reference():
    optimizer, weights, gradients, expected = eventful()
    assert_close(train(optimizer, weights, gradients), expected)


@pytest.mark.parametrize("mode", reference.MODES)
def test_a_missing_or_empty_gradient_leaves_the_others_their_own_norms(mode):
    gradients = [None, np.zeros(0, "float32"), np.float32([3, 4]), np.float32([0.5])]
    weights = [[0.0], np.zeros(0), [0.0, 0.0], [0.0]]
    with pytest.warns(UserWarning, match="Gradients do not exist"):
        actual = train(ClipSGD(1, clip_mode=mode), weights, [gradients])
    assert_close(actual, [0, [], *(-c for c in reference.clip(gradients[2:], 1, mode))])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_several_batches_give_the_result_of_one(monkeypatch, dtype):
    def weights():
        optimizer = ClipAdam(0.1, clip_level="auto")
        start, gradients = problem(shapes=[(3,), (2,), (5, 4), (), (6,)])
        gradients = [[g.astype(dtype) for g in step] for step in gradients]
        return train(optimizer, start, gradients, dtype=dtype)

    expected = weights()
    for module in ("kernels", "lists"):
        monkeypatch.setattr(
            f"keras_clipada._backends.torch.{module}.ACCELERATOR_BATCH", 8
        )
    assert_close(weights(), expected)


@pytest.mark.parametrize("name", ["ClipRAdaGradD", "ClipSGD"])
def test_half_precision_variables_follow_the_reference(name):
    weights, gradients = problem()
    weights = [w.astype("float16") for w in weights]
    chosen = {"learning_rate": 0.3, "clip_level": 0.8, "weight_decay": 0.1}
    chosen |= {} if name == "ClipSGD" else {"eta": 0.4, "b0": 0.7, "epsilon": 0}
    actual = train(make(name, **chosen), weights, gradients, dtype="float16")
    assert_close(actual, reference.run(name, weights, gradients, **chosen), 1e-3)


def has_a_kernel_on_mps(operation):
    """Look it up in the table from which PyTorch's dispatcher is generated."""
    table = files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    entries = table.read_text(encoding="utf-8").split("\n- func: ")

    def look_up(name):
        (entry,) = [e for e in entries if e.startswith(f"{name}(")]
        entry = re.sub("#.*", "", entry)
        if delegate := re.search(r"structured_delegate: (\S+)", entry):
            return look_up(delegate[1])
        return bool(re.search(r"\bMPS\b|Composite", entry)) or "dispatch:" not in entry

    return look_up(operation.__name__.removesuffix(".default"))


def test_every_kernel_exists_on_apples_mps_and_none_has_float64():
    builds = [*EACH.values(), lambda: ClipAdam(clip_mode="unit")]
    watched = [watch(build(), 4, "bfloat16")[0] for build in builds]
    watched.append(watch(ClipAdam(clip_level="auto"), 4, last=1e30)[0])
    used = {operation for kernels in watched for operation in kernels.run}
    assert [operation for operation in used if not has_a_kernel_on_mps(operation)] == []
    assert not any(torch.float64 in kernels.dtypes for kernels in watched)
    assert not has_a_kernel_on_mps(aten.take.default)


def test_no_norm_is_a_dot_product_which_cuda_limits_to_2_to_the_31_entries():
    for mode in ("global", "unit"):
        kernels = watch(ClipAdam(clip_mode=mode), 4, last=1e30)[0]
        assert aten.dot.default not in kernels.run


@pytest.mark.parametrize("bad_rows", [[], [3]], ids=["clean", "dirty"])
def test_clip_rows_adds_one_read_to_a_step_and_no_copy_of_the_weights(bad_rows):
    wide = keras.layers.Dense(1000)
    model = dirty.net(keras.layers.BatchNormalization(), wide, optimizer=ClipAdam())
    x, y = dirty.table()
    dirty.fit_rows(model, dirty.spoiled(x), y)
    callback = ClipRows()

    def step(x):
        batch = torch.tensor(x), torch.tensor(y)
        with Kernels() as kernels, Reads() as reads:
            model.train_function([batch])
        scalars = kernels.run.count(aten._local_scalar_dense.default)
        return kernels, np.array([reads.count, scalars, kernels.uploads])

    plain, plain_waits = step(x)
    callback.set_model(model)
    callback.on_train_batch_begin(0)
    kernels, waits = step(dirty.spoiled(x, rows=bad_rows))
    added = set(kernels.run) - set(plain.run)
    assert aten.topk.default in added
    reads, scalars, uploads = waits - plain_waits
    # The weighted mean of a dirty batch can spare an upload that Keras 3.10 makes.
    assert (reads, scalars) == (1, 0)
    assert uploads <= 0
    assert kernels.shapes.count((4, 1000)) == plain.shapes.count((4, 1000)) > 0
    assert all(map(has_a_kernel_on_mps, added))


def test_clip_rows_sends_no_float64_to_apples_mps(monkeypatch):
    from keras_clipada._backends.torch import rows

    batch = torch.ones(2, dtype=torch.float64)
    assert rows.dense(batch).dtype == torch.float64
    monkeypatch.setattr(rows, "_device", lambda: torch.device("mps"))
    assert rows.dense(batch).dtype == torch.float32
