"""PyTorch model loading and inference. No other package imports torch."""
