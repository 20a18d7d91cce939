"""A learning rate for each layer."""

import json

import keras
import numpy as np
import pytest
from helpers import (
    assert_close,
    assert_resumes,
    count,
    fit,
    make,
    once,
    problem,
    rates,
    reference,
    reloaded,
    small_model,
    stepper,
    values,
)

from keras_clipada import ClipAdam, ClipAdamW, Clipped, ClipSGD, layerwise_decay

MULTIPLIERS = {"^a$": 0.25, "^b$": 0.0}
FACTORS = [0.25, 0.0, 1.0]


def train_named(optimizer, weights, gradients, compiled=False):
    pairs = zip(weights, "abc", strict=False)
    variables = [keras.Variable(np.array(w), name=name) for w, name in pairs]
    step = stepper(optimizer, variables, compiled)
    for each in gradients:
        step(each)
    return values(variables)


def by_the_paper(name, optimizer, weights, gradients, **changes):
    """Return each variable from a run of the whole model at that variable's rate."""
    config = optimizer.get_config() | changes
    options = {k: v for k, v in config.items() if k in reference.run.__kwdefaults__}
    if options.get("eta") == "lr_squared":
        options["eta"] = 0.05**2
    return [
        reference.run(name, weights, gradients, learning_rate=0.05 * f, **options)[i]
        for i, f in enumerate(FACTORS)
    ]


@pytest.mark.parametrize("name", reference.CLASSES)
def test_a_variable_moves_and_decays_at_its_own_rate_under_one_norm(name):
    weights, gradients = problem()
    optimizer = make(
        name, 0.05, weight_decay=0.5, learning_rate_multipliers=MULTIPLIERS
    )
    trained = train_named(optimizer, weights, gradients, compiled=True)
    assert_close(trained, by_the_paper(name, optimizer, weights, gradients))
    np.testing.assert_array_equal(trained[1], weights[1])


@once
@pytest.mark.parametrize("name", ["ClipAdam", "ClipRAdaGradD", "ClipSGD"])
def test_large_variables_keep_their_rates_when_updated_in_pieces(name):
    weights, gradients = problem(2, [(1100, 1000), (300, 1000), (1100, 1000)])
    optimizer = make(
        name, 0.05, weight_decay=0.5, learning_rate_multipliers=MULTIPLIERS
    )
    trained = train_named(optimizer, weights, gradients)
    assert_close(trained, by_the_paper(name, optimizer, weights, gradients), 1e-4)


@once
def test_it_is_pytorch_s_parameter_groups():
    import torch

    weights, gradients = problem()
    parameters = [torch.tensor(w) for w in weights]
    pairs = zip(parameters, FACTORS, strict=True)
    groups = [{"params": [p], "lr": 0.05 * factor} for p, factor in pairs]
    peer = torch.optim.AdamW(groups, eps=0, weight_decay=0.5)
    for each in gradients:
        for parameter, gradient in zip(parameters, each, strict=True):
            parameter.grad = torch.tensor(gradient)
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        peer.step()
    ours = ClipAdamW(
        0.05,
        global_clipnorm=1.0,
        epsilon=0,
        weight_decay=0.5,
        learning_rate_multipliers=MULTIPLIERS,
    )
    assert_close(train_named(ours, weights, gradients), values(parameters))


def test_a_nan_in_one_layer_skips_them_all():
    optimizer = ClipSGD(1.0, learning_rate_multipliers={"a": 0.5})
    assert train_named(optimizer, [0.0, 0.0], [[np.nan, 0.5]]) == [0, 0]
    assert count(optimizer.skipped_steps) == 1


def test_a_subclass_gets_the_rate_of_its_variable():
    class Signs(ClipSGD):
        def update_step(self, gradient, variable, learning_rate):
            self.assign_sub(variable, learning_rate * keras.ops.sign(gradient))

    optimizer = Signs(2.0, learning_rate_multipliers=MULTIPLIERS)
    assert_close(train_named(optimizer, [0.0] * 3, [[0.1] * 3]), [-0.5, 0, -2])


def test_the_first_pattern_that_matches_wins_also_after_sorting_a_config():
    made = ClipSGD(1.0, learning_rate_multipliers={"b": 0.5, "a|b": 0.25})
    config = json.loads(json.dumps(made.get_config(), sort_keys=True))
    for optimizer in (made, ClipSGD.from_config(config)):
        moved = train_named(optimizer, [0.0] * 3, [[0.5] * 3])
        assert_close(moved, [-0.125, -0.25, -0.5])


def test_a_pattern_without_a_match_is_an_error_but_a_saved_one_only_warns():
    optimizer = ClipAdam(learning_rate_multipliers={"hiden": 0.1, "out": 2})
    variables = small_model().trainable_variables
    with pytest.warns(UserWarning, match="no match for 'hiden'$"):
        ClipAdam.from_config(optimizer.get_config()).build(variables)
    with pytest.raises(ValueError, match=r"hidden/kernel.*no match for 'hiden'$"):
        optimizer.build(variables)


@pytest.mark.parametrize("factor", [-1, np.nan, np.inf, "1", None])
def test_a_wrong_factor_is_named_with_its_pattern(factor):
    with pytest.raises(ValueError, match=r"learning_rate_multipliers\['head'\]"):
        ClipAdam(learning_rate_multipliers={"head": factor})


def test_clipped_says_where_rates_by_layer_are():
    with pytest.raises(ValueError, match=r"ClipAdamW.*MultiOptimizer"):
        Clipped(keras.optimizers.SGD(), learning_rate_multipliers={"a": 1})


def chain(*layers):
    x = y = keras.Input((1,))
    for layer in layers:
        y = layer(y)
    return keras.Model(x, y)


def dense(name, **options):
    return keras.layers.Dense(1, use_bias=False, name=name, **options)


@once
def test_layerwise_decay_does_not_take_one_name_for_a_longer_one():
    names = ["block_1", "block_10", "sub_block_1", "block_1_", "block_11"]
    model = chain(*map(dense, names))
    found = rates(model, layerwise_decay(model.layers, 0.5))
    assert_close(found.values(), [1 / 16, 1 / 8, 1 / 4, 1 / 2, 1])


@once
def test_layerwise_decay_counts_groups_and_frozen_layers_but_not_dropout():
    a, b, c, d, head = map(dense, ["a", "b", "c", "d", "head"])
    frozen, dropout = dense("frozen", trainable=False), keras.layers.Dropout(0.1)
    inner = chain(c, d)
    model = chain(a, b, frozen, dropout, inner, head)
    found = rates(model, layerwise_decay([[a, b], frozen, dropout, inner], 0.5))
    assert_close(found.values(), [0.25, 0.25, 1, 1, 1])
    found = rates(model, layerwise_decay(model.layers, 0.5))
    assert_close(found.values(), [1 / 16, 1 / 8, 0.5, 0.5, 1])


@once
@pytest.mark.parametrize(
    ("layers", "decay", "message"),
    [
        (lambda: small_model().layers, 1.5, "`decay`"),
        (small_model, 0.5, "model.layers"),
        (lambda: ["hidden"], 0.5, "list of Keras layers"),
        (lambda: [dense("a")], 0.5, "unbuilt layer 'a'"),
        (list, 0.5, "no layer with any"),
        (lambda: [chain(dense("a")), chain(dense("a"))], 0.5, "path 'a/kernel'"),
    ],
)
def test_layerwise_decay_names_what_is_wrong(layers, decay, message):
    with pytest.raises(ValueError, match=message):
        layerwise_decay(layers(), decay)


@once
@pytest.mark.parametrize("epochs_before", [0, 1])
def test_a_saved_model_keeps_its_rates(tmp_path, epochs_before):
    model = small_model()
    multipliers = layerwise_decay(model.layers, 0.1)
    model.compile(ClipAdam(0.05, learning_rate_multipliers=multipliers), "mse")
    fit(model, epochs=epochs_before)
    loaded = assert_resumes(model, tmp_path)
    assert loaded.optimizer.learning_rate_multipliers == multipliers


def steps_of(optimizer, model):
    variables = model.trainable_variables
    before = values(variables)
    stepper(optimizer, variables)([np.ones(v.shape, "float32") for v in variables])
    return [(a - b).item() for a, b in zip(before, values(variables), strict=True)]


@once
def test_in_the_config_of_a_built_optimizer_the_patterns_decide():
    built = ClipSGD(1.0, clip_level=None, learning_rate_multipliers={"stem/": 0})
    assert_close(steps_of(built, chain(dense("stem"), dense("head"))), [0, 1])
    again = ClipSGD.from_config(built.get_config())
    assert_close(steps_of(again, chain(dense("adapter"), dense("stem"))), [1, 0])


@once
@pytest.mark.parametrize(
    ("names", "warning", "expected"),
    [
        (["dense_2", "dense_3"], "other numbers", [0.25, 1]),
        (["dense_1", "dense_2"], "other numbers", [0.25, 1]),
        (["stem", "head"], "no match", [1, 1]),
        (["dense_2", "dense_3", "dense_4"], "no match", [1, 1, 1]),
    ],
)
def test_a_config_goes_by_position_only_for_layers_numbered_anew(
    names, warning, expected
):
    model = chain(dense("dense"), dense("dense_1"))
    multipliers = layerwise_decay(model.layers, 0.25)
    built = ClipSGD(1.0, clip_level=None, learning_rate_multipliers=multipliers)
    built.build(model.trainable_variables)
    # A config that is read and written before its build loses nothing.
    unbuilt = ClipSGD.from_config(built.get_config())
    again = ClipSGD.from_config(unbuilt.get_config())
    with pytest.warns(UserWarning, match=warning):
        assert_close(steps_of(again, chain(*map(dense, names))), expected)


@keras.saving.register_keras_serializable("tests")
class Unnamed(keras.Model):
    """Its layers get other numbers at each loading."""

    def __init__(self, **options):
        super().__init__(**options)
        self.first, self.last = dense(None), dense(None)

    def call(self, x):
        return self.last(self.first(x))


@once
def test_the_config_of_a_loaded_optimizer_serves_the_loaded_model(tmp_path):
    model = Unnamed()
    model(np.ones((1, 1)))
    multipliers = layerwise_decay(model.layers, 0.25)
    model.compile(ClipSGD(1.0, clip_level=None, learning_rate_multipliers=multipliers))
    model.optimizer.build(model.trainable_variables)
    loaded = reloaded(model, tmp_path)
    assert loaded.first.name != model.first.name
    config = json.loads(json.dumps(loaded.optimizer.get_config()))
    assert_close(steps_of(ClipSGD.from_config(config), loaded), [0.25, 1])
