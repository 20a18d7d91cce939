"""TensorFlow keeps the plain loops: XLA joins their kernels."""

from keras_clipada._backends.protocols.lists import Lists

TensorFlowLists = Lists
