"""Optimized model layers: attention, linear layers, quantization and token sampling."""
