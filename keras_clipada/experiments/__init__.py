"""The `keras-clipada` command. Its modules are private."""

from keras_clipada.experiments.glue._vocabulary import uncased

__all__ = ["uncased"]
