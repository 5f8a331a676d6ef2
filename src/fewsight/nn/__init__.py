"""Networks. Shapes: V views, B batch, N patches, D width, K prototypes."""
