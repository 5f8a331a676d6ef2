"""Holds backbones and layers. Shapes are with V views, B batch, N patches, D width, K prototypes."""
