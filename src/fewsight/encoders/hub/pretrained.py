"""TRANSITION: goes when its users have moved."""


class PretrainedEncoder:
    pass
