"""Every use of Keras' private parts. `test_keras_internals.py` lists them."""
