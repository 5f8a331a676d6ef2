"""TRANSITION: goes when its users have moved."""


def stamp_of(encoder, images=None):
    return encoder.stamp(images)
