"""Runs encoders through ONNX Runtime: in int8, or without importing PyTorch."""
