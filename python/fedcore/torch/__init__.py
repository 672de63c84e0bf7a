"""PyTorch as a local language. It needs the extra `torch`."""
