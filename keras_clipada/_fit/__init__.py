"""The work around Keras' train step. Start at `dispatcher.py`."""
