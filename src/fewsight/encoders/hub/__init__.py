"""Loads pretrained models of transformers and timm."""
