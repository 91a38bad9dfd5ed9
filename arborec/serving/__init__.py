"""The model directory, and recommendations from it. This package does not import PyTorch."""
