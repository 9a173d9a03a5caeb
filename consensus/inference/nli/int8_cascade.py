"""The int8 copy of the NLI model. Its low-margin predictions are recomputed in full precision."""

from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from consensus.inference.layers.linear import copy_with_shared_weights, optimize_linear_layers
from consensus.inference.layers.quantization import Int8FeedForward, Int8Linear

VALIDATED_MODELS = frozenset({"MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli"})
"""Models for which int8 and the prefilter were measured to match float32 (scripts/experiments/nli_precision.py)."""
LOW_MARGIN_RATIO = 1.4
"""The odds between entailment and the next label below which a pair is recomputed. int8 seldom errs by more."""

CALIBRATION_PAIRS = (
    ("Which river flows through Vienna? Answer: the Danube", "Answer: Danube River"),
    ("when did the last ice age end? Answer: about 11,700 years ago", "Answer: 10,000 BC"),
    ("Who composed 'Carmen' (1875)? Answer: Georges Bizet", "Answer: It was composed by Giuseppe Verdi, in Milan."),
    ("How many legs has a spider? Answer: Eight", "Answer: 8 legs"),
    ("In chemistry, what does the symbol K stand for? Answer: POTASSIUM", "Answer: kelvin, a unit of temperature"),
    ("who plays the doctor in the new series? Answer: I think it's Anna O'Neill & Tom Wu", "Answer: no one"),
    ("Is the tomato a fruit? Answer: Yes", "Answer: No, it is a vegetable"),
    ("The shop sells pens at $1.50 each, so a dozen cost 12 x 1.5 = 18 dollars.", "A dozen pens cost $18."),
    ("A man is walking his dog in the rain.", "Somebody is outdoors."),
    (
        "The architect (born 4 May 1952) studied in Zurich, and from 1981 to 1990 she taught at a college in Ohio. "
        "Her best-known work, a library, won two prizes; critics did not like it, however.",
        "She never worked in the United States.",
    ),
)
"""Calibration inputs, used only to measure each channel's activation range."""


@torch.no_grad()
def quantize_model[T: nn.Module](model: T, calibration_inputs: Mapping[str, Tensor]) -> T:
    """Return an int8 copy. The last layer's output side stays unquantized: it runs on few tokens."""
    network: Any = copy_with_shared_weights(model)
    optimize_linear_layers(network, allow_packing=False)
    layers = list(network.layers)
    activations: dict[nn.Module, Tensor] = {}
    hooks = [
        module.register_forward_pre_hook(lambda module, inputs: activations.update({module: inputs[0]}))
        for layer in layers
        for module in (layer.project, layer.merge, layer.feed, layer.feed[2])
    ]
    network(**calibration_inputs)
    for hook in hooks:
        hook.remove()
    for layer in layers:
        layer.project = Int8Linear(layer.project.weight, layer.project.bias, activations[layer.project])
    for layer in layers[:-1]:
        layer.merge = Int8Linear(layer.merge.weight, layer.merge.bias, activations[layer.merge])
        layer.feed = Int8FeedForward(layer.feed[0], layer.feed[2], activations[layer.feed], activations[layer.feed[2]])
    optimize_linear_layers(network)
    return cast("T", network)
