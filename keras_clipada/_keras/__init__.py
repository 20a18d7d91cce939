"""Every use of Keras' private parts. `tests/test_keras_internals.py` lists them."""
