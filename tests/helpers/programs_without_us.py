"""Keras programs that use nothing of ours. Run as a script, it prints their results.

It runs them once before importing `keras_clipada`, and once after.
"""

import json
import pickletools

import cloudpickle
import keras
import numpy as np

X, Y = np.ones((4, 2), "float32"), np.ones((4, 1), "float32")


def linear(cls=keras.Sequential):
    return cls([keras.Input((2,)), keras.layers.Dense(1, kernel_initializer="ones")])


def callbacks_in_a_custom_loop():
    seen = []
    callback = keras.callbacks.LambdaCallback(on_train_begin=seen.append)
    keras.callbacks.CallbackList([callback]).on_train_begin({"x": 1})
    return seen


def callbacks_in_a_tuple():
    group = keras.callbacks.CallbackList()
    group.callbacks = given = (keras.callbacks.History(),)
    group.set_model(model=(model := linear()))
    return group.callbacks is given, given[0].model is model


def functions_before_compile():
    model = linear()
    results = model.make_train_function(), model.make_test_function(force=True)
    return results, callable(model.train_function), callable(model.test_function)


def a_function_is_made_once():
    (model := linear()).compile("sgd", "mse")
    model.make_train_function()
    first = model.train_function
    return model.make_train_function() is first, model.train_function is first


def static_and_class_methods():
    class Own(keras.Model):
        @staticmethod
        def get_compile_config():
            return {"a": 1}

        @classmethod
        def compile_from_config(cls, config):
            return cls.__name__, config

    return Own().get_compile_config(), Own().compile_from_config({})


def a_subclass_in_a_cloudpickle():
    class Own(keras.Model):
        def get_compile_config(self):
            return {}

    texts = [str(arg) for _, arg, _ in pickletools.genops(cloudpickle.dumps(Own))]
    return [text for text in texts if "keras_clipada." in text]


def a_subclass_keeps_its_methods():
    def get_compile_config(self):
        return {}

    own = type("Own", (keras.Model,), {"get_compile_config": get_compile_config})
    return own.get_compile_config is get_compile_config


def training_from_a_config_and_a_state_tree():
    model, other = linear(), linear()
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()), "mse")
    other.compile_from_config(config=model.get_compile_config())
    other.set_state_tree(state_tree=other.get_state_tree())
    return other.fit(X, Y, epochs=2, verbose=0, validation_data=(X, Y)).history


PROGRAMS = [
    callbacks_in_a_custom_loop,
    callbacks_in_a_tuple,
    functions_before_compile,
    a_function_is_made_once,
    static_and_class_methods,
    a_subclass_in_a_cloudpickle,
    a_subclass_keeps_its_methods,
    training_from_a_config_and_a_state_tree,
]


def result_of(program):
    try:
        return program()
    except AttributeError as error:  # Some releases of Keras need `compile` first.
        return f"raises {error}"


if __name__ == "__main__":
    before = {program.__name__: result_of(program) for program in PROGRAMS}
    import keras_clipada  # noqa: F401

    after = {program.__name__: result_of(program) for program in PROGRAMS}
    print("results:", json.dumps([before, after]))
