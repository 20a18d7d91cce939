"""Sound Keras programs of many kinds. Each trains a model, with the given callbacks."""

import keras
import numpy as np

from helpers import BACKEND, KERAS, native_batches
from helpers.dirty import compiled, net, table
from keras_clipada import ClipAdam

layers, ops = keras.layers, keras.ops
PROGRAMS = {}
ROWS = 96
X, Y = table(ROWS)
SEQUENCES = table(ROWS, 12)[0].reshape(ROWS, 3, 4)
IMAGES = table(ROWS, 64)[0].reshape(ROWS, 8, 8, 1)
CLASSES = np.arange(ROWS) % 3
TOKENS = np.random.default_rng(0).integers(1, 9, (ROWS, 5), "int32")
TOKENS[::2, 3:] = 0


def program(*backends):
    """Register a function that returns a model and the arguments of its `fit`."""

    def register(function):
        if not backends or BACKEND in backends:
            PROGRAMS[function.__name__] = function
        return function

    return register


def stack(shape, *parts, dtype=None):
    return keras.Sequential([keras.Input(shape, dtype=dtype), *parts])


def on(x, y=None, **options):
    return {"x": x, "y": y, "batch_size": 32} | options


class Linear(keras.Model):
    def __init__(self, units=1):
        super().__init__()
        self.dense = layers.Dense(units)

    def call(self, x):
        return self.dense(x)


@program()
def regression_with_validation():
    model = net(metrics=["mae", keras.metrics.RootMeanSquaredError()])
    return model, on(X, Y, validation_split=0.25)


@program()
def classifier_with_class_weights():
    metrics = [keras.metrics.AUC(name="auc"), keras.metrics.Precision(name="precision")]
    model = net(loss="bce", activation="sigmoid", weighted_metrics=metrics)
    return model, on(X, np.float32(Y > 1), class_weight={0: 1, 1: 4})


@program()
def convolutions_with_normalization_and_dropout():
    parts = [layers.Conv2D(2, 3), layers.BatchNormalization(), layers.Dropout(0.3)]
    model = stack((8, 8, 1), *parts, layers.Flatten(), layers.Dense(3, "softmax"))
    loss = "sparse_categorical_crossentropy"
    return compiled(model, loss, metrics=["accuracy"]), on(IMAGES, CLASSES)


@program()
def recurrent_net_with_dropout():
    recurrent = layers.GRU(2, dropout=0.3, recurrent_dropout=0.2)
    return compiled(stack((3, 4), recurrent, layers.Dense(1))), on(SEQUENCES, Y)


@program()
def language_model_with_padding():
    parts = [layers.Embedding(9, 4, mask_zero=True), layers.Dense(9)]
    loss = keras.losses.SparseCategoricalCrossentropy(True)
    model = compiled(stack((5,), *parts, dtype="int32"), loss, metrics=["accuracy"])
    return model, on(TOKENS, TOKENS)


@program()
def attention():
    x = keras.Input((3, 4))
    mixed = layers.MultiHeadAttention(2, 2)(x, x, use_causal_mask=True)
    y = layers.Dense(1)(layers.LayerNormalization()(mixed)[:, -1])
    return compiled(keras.Model(x, y)), on(SEQUENCES, Y)


@program()
def two_outputs_with_weights_of_their_own():
    x = keras.Input((4,))
    model = keras.Model(x, {name: layers.Dense(1, name=name)(x) for name in "ab"})
    compiled(model, {"a": "mse", "b": "mae"}, loss_weights={"a": 1, "b": 0.3})
    weights = {"a": abs(X[:, 0]), "b": np.float32(X[:, 1] > 0)}
    return model, on(X, {"a": Y, "b": -Y}, sample_weight=weights)


@program()
def added_loss_alone_with_targets():
    class Shrinking(Linear):
        def call(self, x):
            self.add_loss(ops.mean(self.dense(x) ** 2))
            return x

    return compiled(Shrinking(), None), on(X, Y)


@program()
def loss_that_overrides_call():
    class Doubled(keras.losses.MeanSquaredError):
        def __call__(self, y, p, sample_weight=None):
            return 2 * super().__call__(y, p, sample_weight)

    return net(loss=Doubled()), on(X, Y)


@program()
def input_with_an_empty_axis():
    x, nothing = keras.Input((4,)), keras.Input((0,))
    y = layers.Dense(1)(layers.Concatenate()([x, nothing]))
    return compiled(keras.Model([x, nothing], y)), on([X, X[:, :0]], Y)


@program()
def input_with_no_time_steps():
    x, nothing = keras.Input((4,)), keras.Input((0, 4))
    y = layers.Dense(1)(x + ops.sum(nothing, 1))
    return compiled(keras.Model([x, nothing], y)), on([X, SEQUENCES[:, :0]], Y)


def _counts_from_raw_features(normalization):
    model = stack((3, 4), normalization, layers.Dense(1, "exponential"))
    return compiled(model, "poisson"), on(SEQUENCES + 2000, abs(SEQUENCES[..., :1]))


@program()
def normalization_of_each_time_step():
    inner = layers.BatchNormalization()
    return _counts_from_raw_features(layers.TimeDistributed(inner))


@program()
def subclass_of_batch_normalization():
    class Own(layers.BatchNormalization):
        pass

    return _counts_from_raw_features(Own())


@program()
def logits_with_a_large_negative_mask():
    class Allowed(layers.Dense):
        def call(self, x):
            return super().call(x) + ops.array([0, 0, 0, -1e30], "float32")

    loss = keras.losses.SparseCategoricalCrossentropy(True)
    return compiled(stack((4,), Allowed(4)), loss), on(X, CLASSES)


@program()
def variational_autoencoder():
    class Sampling(layers.Layer):
        def __init__(self):
            super().__init__()
            self.seed = keras.random.SeedGenerator(1)

        def call(self, x):
            self.add_loss(ops.mean(x**2) / 10)
            return x + keras.random.normal(ops.shape(x), seed=self.seed)

    return compiled(stack((4,), layers.Dense(2), Sampling(), layers.Dense(4))), on(X, X)


@program()
def layer_that_counts_its_calls():
    class Annealing(layers.Layer):
        def __init__(self):
            super().__init__()
            self.calls = 0

        def call(self, x):
            self.calls += 1
            return x / self.calls

    return net(Annealing(), run_eagerly=True), on(X, Y)


@program()
def own_compute_loss_and_tracker():
    class Tracking(Linear):
        def __init__(self):
            super().__init__()
            self.size = keras.metrics.Mean(name="size")

        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            self.size.update_state(abs(y_pred))
            return ops.mean((y - y_pred) ** 2)

    return compiled(Tracking(), None), on(X, Y)


@program()
def frozen_base():
    base = stack((4,), layers.Dense(4), layers.BatchNormalization())
    base.trainable = False
    return net(base), on(X, Y)


@program()
def mixed_precision():
    keras.config.set_dtype_policy("mixed_float16")
    return net(layers.BatchNormalization(), optimizer=ClipAdam()), on(X, Y / 4)


@program()
def accumulation_and_averaging():
    options = {"gradient_accumulation_steps": 2, "use_ema": True}
    steps = 1 if BACKEND == "torch" and KERAS < (3, 16) else 2
    optimizer = keras.optimizers.AdamW(**options)
    return net(optimizer=optimizer, steps_per_execution=steps), on(X, Y)


@program()
def low_rank_adapters():
    model = stack((4,), layers.Dense(4), layers.Dense(1))
    model.layers[0].enable_lora(2)
    return compiled(model), on(X, Y)


@program("jax", "torch")
def rematerialized_layers():
    with keras.RematScope("full"):
        return net(), on(X, Y)


@program()
def native_loader_of_float64():
    return net(), {"x": native_batches(np.float64(X), np.float64(Y), 32, False)}


@program()
def dice_loss_on_images():
    model = stack((8, 8, 1), layers.Conv2D(1, 1, activation="sigmoid"))
    return compiled(model, keras.losses.Dice()), on(IMAGES, np.float32(IMAGES > 0))


@program("torch")
def pytorch_modules():
    import torch

    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            parts = torch.nn.BatchNorm1d(4), torch.nn.Dropout(), torch.nn.Linear(4, 1)
            self.inner = torch.nn.Sequential(*parts)

        def call(self, x):
            return torch.exp(self.inner(x) / 4)

    return compiled(Net(), "poisson"), on(X + 2000, abs(Y))


@program("tensorflow")
def whole_step_under_xla():
    front = layers.BatchNormalization()
    return net(front, optimizer=ClipAdam(), jit_compile=True), on(X[:-5], Y[:-5])


@program()
def stateful_lstm():
    parts = [keras.Input((3, 4), 32), layers.LSTM(2, stateful=True), layers.Dense(1)]
    return compiled(keras.Sequential(parts)), on(SEQUENCES, Y)


if BACKEND == "torch" and KERAS == (3, 15):  # Keras itself cannot fit it.
    del PROGRAMS["stateful_lstm"]


@program()
def image_augmentation():
    front = [layers.RandomFlip(), layers.RandomContrast(0.2), layers.GaussianNoise(0.1)]
    model = stack((8, 8, 1), *front, layers.Flatten(), layers.Dense(1))
    return compiled(model), on(IMAGES, Y)


@program()
def spectral_normalization():
    return net(layers.SpectralNormalization(layers.Dense(4))), on(X, Y)


@program()
def contrastive_pairs_with_a_shared_tower():
    a, b = keras.Input((4,)), keras.Input((4,))
    tower = keras.Sequential([layers.Dense(3), layers.BatchNormalization()])

    def loss(_, both):
        logits = ops.matmul(both[:, :3], ops.transpose(both[:, 3:]))
        return ops.logsumexp(logits, 1) - ops.sum(both[:, :3] * both[:, 3:], 1)

    model = keras.Model([a, b], layers.Concatenate()([tower(a), tower(b)]))
    return compiled(model, loss), on([X, X + Y], Y)


@program()
def connectionist_temporal_classification():
    model = stack((3, 4), layers.Dense(3))
    return compiled(model, keras.losses.CTC()), on(SEQUENCES, 1 + CLASSES[:, None] % 2)


@program()
def bytes_and_booleans():
    pixels, flag = keras.Input((4,), dtype="uint8"), keras.Input((1,), dtype="bool")
    both = ops.concatenate(
        [layers.Rescaling(1 / 255)(pixels), ops.cast(flag, "float32")], 1
    )
    model = compiled(
        keras.Model([pixels, flag], layers.Dense(1, "sigmoid")(both)), "bce"
    )
    return model, on([np.uint8(abs(X) * 50), Y > 1], Y > 0)


@program()
def optional_input_that_is_absent():
    class Optional(Linear):
        def call(self, x):
            return self.dense(x["a"] if x["b"] is None else x["a"] + x["b"])

    return compiled(Optional()), on({"a": X, "b": None}, Y)


if KERAS < (3, 11):  # Its `fit` takes no `None` among arrays.
    del PROGRAMS["optional_input_that_is_absent"]


@program()
def sequences_of_varying_length():
    class Lengths(keras.utils.PyDataset):
        def __len__(self):
            return 3

        def __getitem__(self, i):
            return SEQUENCES[i::3, : i + 1], SEQUENCES[i::3, : i + 1, :1]

    inner = keras.Sequential([layers.Dense(2), layers.Dense(1)])
    model = stack((None, 4), layers.BatchNormalization(), inner)
    return compiled(model, metrics=["mae"]), {"x": Lengths()}


@program()
def distillation_from_a_teacher():
    class Distiller(Linear):
        def __init__(self):
            super().__init__(3)
            self.teacher = stack((4,), layers.Dense(3, trainable=False))

        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            own = super().compute_loss(x, y, y_pred, sample_weight)
            return own + ops.mean((self.teacher(x) - y_pred) ** 2)

    loss = keras.losses.SparseCategoricalCrossentropy(True)
    return compiled(Distiller(), loss), on(X, CLASSES)


@program()
def regularized_float64_model_with_one_hot_labels():
    options = {"kernel_regularizer": "l2", "activity_regularizer": "l1"}
    parts = [layers.GroupNormalization(2), layers.Dense(3, "softmax", **options)]
    front = layers.Dense(4, kernel_constraint="max_norm", dtype="float64")
    loss = keras.losses.CategoricalFocalCrossentropy(label_smoothing=0.1)
    metrics = [keras.metrics.F1Score(), keras.metrics.TopKCategoricalAccuracy(2)]
    model = compiled(stack((4,), front, *parts), loss, metrics=metrics)
    return model, on(X, np.eye(3)[CLASSES])


@program()
def several_labels_with_metrics_of_every_kind():
    kinds = keras.metrics
    metrics = [
        *("binary_accuracy", "cosine_similarity", kinds.R2Score(name="r2")),
        kinds.AUC(name="auc", multi_label=True, num_labels=4),
        kinds.Recall(name="recall", class_id=1),
        keras.losses.Huber(name="huber"),
    ]
    weighted = ["mae", kinds.RootMeanSquaredError(name="rmse")]
    options = {"metrics": metrics, "weighted_metrics": weighted}
    model = net(outputs=4, activation="sigmoid", loss="bce", **options)
    return model, on(X, np.float32(X > 0), sample_weight=abs(Y[:, 0]))


@program()
def loss_on_differences_between_time_steps():
    def loss(y, p):
        return ops.mean((y[:, 1:] - y[:, :-1] - p[:, 1:]) ** 2, -1)

    model = stack((None, 4), layers.Dense(4))
    return compiled(model, loss, metrics=[loss]), on(SEQUENCES, SEQUENCES)


@program()
def quantiles_of_one_target():
    def loss(y, p):
        levels = ops.array([0.1, 0.5, 0.9])
        return ops.maximum(levels * (y - p), (levels - 1) * (y - p))

    return net(outputs=3, loss=loss, metrics=["mae"]), on(X, Y)
