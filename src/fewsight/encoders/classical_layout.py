"""The columns of the classical encoder's rows, for code that must not pay for importing it."""

STATISTICS = 8
HISTOGRAM_BINS = 32
