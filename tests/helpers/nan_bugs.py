"""Programs with a NaN in them. Each returns a model, its inputs and its targets."""

import keras
import numpy as np

from helpers import BACKEND
from keras_clipada import ClipAdam

layers, ops = keras.layers, keras.ops
# For each: the function, and the words that its cause must have.
BUGS = {}
ROWS = 256
_rng = np.random.default_rng(0)
X = _rng.normal(size=(ROWS, 4)).astype("float32")
Y = X[:, :1] - X[:, 1:2]
STEPS = _rng.normal(size=(ROWS, 5, 4)).astype("float32")
TOKENS = _rng.integers(1, 9, (ROWS, 5), "int32")
EVERY_TENTH = slice(3, None, 10)


def bug(*words, backends=None):
    def register(function):
        if BACKEND in (backends or [BACKEND]):
            BUGS[function.__name__] = function, words
        return function

    return register


def ready(model, loss="mse", rate=0.01, **options):
    model.compile(ClipAdam(rate, clip_level="auto"), loss, **options)
    return model


def stack(shape, *parts, dtype=None, loss="mse", **options):
    model = keras.Sequential([keras.Input(shape, dtype=dtype), *parts])
    return ready(model, loss, **options)


def dense(*front, outputs=1, activation=None, **options):
    parts = [layers.Dense(8, "tanh"), layers.Dense(outputs, activation)]
    return stack((4,), *front, *parts, **options)


def changed(array, where, value):
    array = array.copy()
    array[where] = value
    return array


def hidden_nan(y, p):
    return ops.mean(ops.where(ops.isnan(y), 0.0, (y - p) ** 2), -1)


def sound_mask(y, p):
    errors = ops.nan_to_num(y) - p
    return ops.mean(ops.where(ops.isnan(y), 0.0, errors**2), -1)


@bug("backward pass", "the loss 'hidden_nan'", "Its targets have NaN")
def mask_after_the_arithmetic(loss=hidden_nan):
    y = np.hstack([Y, -Y])
    is_missing = np.random.default_rng(1).random(y.shape) < 0.2
    return dense(outputs=2, loss=loss), X, changed(y, is_missing, np.nan)


@bug("backward pass", "'distance'", "under the root")
def distance_of_identical_pairs(epsilon=0.0):
    def distance(pair):
        return ops.sqrt(
            ops.sum(ops.square(pair[0] - pair[1]), -1, keepdims=True) + epsilon
        )

    a, b = keras.Input((4,)), keras.Input((4,))
    tower = keras.Sequential([layers.Dense(8, "tanh"), layers.Dense(3)])
    d = layers.Lambda(distance, (1,), name="distance")([tower(a), tower(b)])
    other = changed(X[::-1], EVERY_TENTH, X[EVERY_TENTH])
    return ready(keras.Model([a, b], d)), [X, other], abs(X - other)[:, :1] + 0.1


@bug("backward pass", "binary_focal_crossentropy", "`gamma`")
def focal_loss_on_separable_rows():
    last = layers.Dense(1, kernel_initializer=keras.initializers.Constant(6))
    loss = keras.losses.BinaryFocalCrossentropy(gamma=0.5, from_logits=True)
    return stack((4,), last, loss=loss), X, np.float32(X.sum(1, keepdims=True) > 0)


class OwnNorm(layers.Layer):
    def call(self, x):
        centred = x - ops.mean(x, -1, keepdims=True)
        return centred / (
            ops.sqrt(ops.mean(ops.square(centred), -1, keepdims=True)) + 1e-3
        )


@bug("backward pass", "'norm' (OwnNorm)", "under the root")
def layer_norm_of_a_padded_step():
    front = [layers.Dense(4, use_bias=False), OwnNorm(name="norm"), layers.Flatten()]
    x = changed(STEPS, (EVERY_TENTH, -1), 0)
    # Without XLA, TensorFlow's square root turns a gradient of 0 into 0.
    jit_compile = BACKEND != "torch"
    return stack((5, 4), *front, layers.Dense(1), jit_compile=jit_compile), x, Y


BACKWARD = list(BUGS)


@bug("before any step", "scaling/mean", "column 2", "`adapt`")
def nan_in_adapt():
    scaling = layers.Normalization(name="scaling")
    scaling.adapt(changed(X, (7, 2), np.nan))
    return dense(scaling), X, Y


@bug("before any step", "first/bias", "column 1", "initializer")
def bias_that_starts_as_nan():
    model = dense(layers.Dense(3, name="first"))
    model.layers[0].bias.assign([0, np.nan, 0])
    return model, X, Y


@bug("'first' (Dense)", "2e+05", "column 3", "float16's range")
def feature_beyond_float16():
    keras.config.set_dtype_policy("mixed_float16")
    return dense(layers.Dense(3, name="first")), X + np.float32([0, 0, 0, 2e5]), Y


@bug("'area' (Lambda)", "float16's range", "dtype='float32'")
def sum_over_pixels_in_float16():
    keras.config.set_dtype_policy("mixed_float16")
    area = layers.Lambda(lambda x: ops.sum(x, (1, 2)), (1,), name="area")
    model = stack((512, 256, 1), area, layers.Dense(1))
    return model, np.ones((32, 512, 256, 1), "float32"), Y[:32]


@bug("input 'features'", "column 1", "constant column")
def constant_column_over_its_deviation():
    x = keras.Input((4,), name="features")
    model = ready(keras.Model(x, layers.Dense(1)(x)))
    return model, changed(X, (slice(None), 1), np.nan), Y


@bug("The input has NaN in columns 0, 1, 2, 3", "`Masking` cannot match NaN")
def masking_of_nan():
    model = stack((5, 4), layers.Masking(np.nan), layers.Dense(1))
    return model, changed(STEPS, (EVERY_TENTH, -1), np.nan), STEPS[..., :1]


class MaskedMean(layers.Layer):
    def call(self, x, mask=None):
        weights = ops.cast(mask, x.dtype)[..., None]
        return ops.sum(x * weights, 1) / ops.sum(weights, 1)

    def compute_mask(self, x, mask):
        return None


@bug("'pool' (MaskedMean)", "all padding")
def row_of_padding_before_pooling():
    parts = [layers.Embedding(9, 4, mask_zero=True), MaskedMean(name="pool")]
    model = stack((5,), *parts, layers.Dense(1), dtype="int32")
    return model, changed(TOKENS, EVERY_TENTH, 0), Y


@bug("'memory' (LSTM)", "overflows", "'tanh'")
def relu_lstm_that_overflows():
    grows = {"kernel_initializer": "ones", "recurrent_initializer": "ones"}
    model = stack(
        (60, 1), layers.LSTM(4, "relu", name="memory", **grows), layers.Dense(1)
    )
    return model, abs(np.tile(X, 15))[:64, :, None] + 1, Y[:64]


def log_error(y, p):
    return ops.mean((ops.log(y) - p) ** 2, -1)


@bug("loss 'log_error'", "targets there are all 0", "logarithm")
def logarithm_of_a_target_of_zero():
    return dense(loss=log_error), X, changed(np.exp(Y), EVERY_TENTH, 0)


@bug("'words' (Embedding)", "the id 9", "`input_dim` is 9", backends=["jax"])
def token_beyond_the_table():
    parts = [layers.Embedding(9, 4, name="words"), layers.Flatten(), layers.Dense(1)]
    return stack((5,), *parts, dtype="int32"), changed(TOKENS, (40, 2), 9), Y


@bug("too long for its frames", "needs 7 frames", "gives 5")
def ctc_label_that_is_too_long():
    model = stack((5, 4), layers.Dense(4), loss=keras.losses.CTC())
    labels = np.tile([1, 2, 0, 0], (ROWS, 1))
    return model, STEPS, changed(labels, [40, 90], 3)


@bug("`add_loss`", "'sampling' (Sampling)", "`exp`")
def variance_that_overflows_in_an_added_loss():
    class Sampling(layers.Layer):
        def call(self, x):
            self.add_loss(ops.mean(ops.exp(x) - x))
            return x

    return dense(Sampling(name="sampling")), 300 * X, Y


@bug("loss 'poisson'", "and the predictions from -", "logarithm")
def poisson_loss_on_a_linear_output():
    return dense(loss="poisson"), X, abs(Y).round()


@bug("backward pass", "a regularizer of the layer 'first'", "first/bias")
def norm_as_the_regularizer_of_a_new_bias():
    class Norm(keras.regularizers.Regularizer):
        def __call__(self, w):
            return ops.sqrt(ops.sum(ops.square(w)))

    return dense(layers.Dense(4, name="first", bias_regularizer=Norm())), X, Y


@bug("'logarithm' (Lambda)", "rounded to 0", "dtype='float32'")
def epsilon_that_float16_rounds_to_zero():
    keras.config.set_dtype_policy("mixed_float16")
    front = layers.Lambda(lambda x: ops.log(ops.relu(x) + 1e-10), name="logarithm")
    return dense(front), X, Y


@bug("gets the label 3", "from 0 to 2")
def classes_that_count_from_one():
    loss = keras.losses.SparseCategoricalCrossentropy(True)
    return dense(outputs=3, loss=loss), X, 1 + np.arange(ROWS) % 3
