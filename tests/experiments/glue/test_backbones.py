"""Rates by layer on keras-hub's models."""

import re

import pytest
from helpers import once, rates

from keras_clipada import layerwise_decay


@once
def test_each_of_twelve_transformer_layers_gets_its_own_rate():
    import keras_hub

    backbone = keras_hub.models.BertBackbone(20, 12, 1, 4, 4)
    model = keras_hub.models.BertTextClassifier(backbone, 2, preprocessor=None)
    embeddings = [layer for layer in backbone.layers if "embedding" in layer.name]
    layers = [embeddings, *backbone.transformer_layers, model.output_dense]
    found = rates(model, layerwise_decay(layers, 0.8))
    assert len(found) == len(model.trainable_variables)
    for path, rate in found.items():
        depth = 13 * ("embedding" in path)
        if match := re.match(r"transformer_layer_(\d+)/", path):
            depth = 12 - int(match[1])
        assert rate == pytest.approx(0.8**depth, rel=1e-4), path


@once
def test_lora_s_adapters_get_the_rate_of_their_frozen_block():
    import keras_hub

    backbone = keras_hub.models.BertBackbone(20, 2, 1, 4, 4)
    model = keras_hub.models.BertTextClassifier(backbone, 2, preprocessor=None)
    backbone.enable_lora(2)
    embeddings = [layer for layer in backbone.layers if "embedding" in layer.name]
    layers = [embeddings, *backbone.transformer_layers, model.output_dense]
    found = rates(model, layerwise_decay(layers, 0.5))
    expected = {"transformer_layer_0": 0.25, "transformer_layer_1": 0.5, "logits": 1}
    assert sum("lora_kernel" in path for path in found) == 8
    for path, rate in found.items():
        assert rate == pytest.approx(expected[path.split("/")[0]], rel=1e-4), path
