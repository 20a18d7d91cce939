"""TensorFlow's sparse gradients, in a form that can be clipped and compiled."""

import tensorflow as tf


class DivisibleSlices(tf.IndexedSlices):
    """Sparse rows that survive the `gradient / loss_scale_factor` in Keras' `apply`."""

    def __truediv__(self, divisor: float) -> tf.IndexedSlices:
        return tf.IndexedSlices(self.values / divisor, self.indices, self.dense_shape)


def sum_duplicates(gradient: tf.IndexedSlices) -> tf.IndexedSlices:
    """Gather each row's sum in its first entry, and leave zeros in its repeats.

    Unlike `tf.unique`, this keeps the shapes static.
    """
    values, rows = gradient.values, gradient.indices
    count = tf.size(rows)
    order = tf.argsort(rows)
    rows = tf.gather(rows, order)
    position = tf.range(count)
    is_new = tf.not_equal(rows, tf.gather(rows, tf.maximum(position - 1, 0)))
    group = tf.cumsum(tf.cast(is_new, tf.int32))
    first = tf.gather(tf.math.unsorted_segment_min(position, group, count), group)
    sums = tf.math.unsorted_segment_sum(tf.gather(values, order), first, count)
    return tf.IndexedSlices(sums, rows)


def pad(gradient: tf.IndexedSlices) -> tf.IndexedSlices:
    """Pad a varying number of rows to a power of two: XLA compiles once a shape."""
    count = tf.size(gradient.indices)
    sizes = tf.constant([2**k for k in range(31)])
    padding = [[0, tf.reduce_min(tf.where(sizes >= count, sizes, sizes[-1])) - count]]
    other_axes = [[0, 0]] * (gradient.values.shape.rank - 1)
    values = tf.pad(gradient.values, padding + other_axes)
    rows = tf.pad(gradient.indices, padding)
    return tf.IndexedSlices(values, rows)
