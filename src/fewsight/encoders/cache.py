"""TRANSITION: goes when its users have moved."""


def features(encoder, images):
    return encoder.features(images)


features_in_pieces = features
