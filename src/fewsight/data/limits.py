"""Sizes past which input is refused at once, instead of exhausting the machine."""

PIXELS_PER_IMAGE = 150_000_000
VALUES_PER_IMAGE = 4 * PIXELS_PER_IMAGE
"""Pixels times bands."""
ARCHIVE_BYTES = 200 * 2**30
"""Once unpacked."""
ARCHIVE_RATIO = 200
"""Unpacked over packed size."""
ARCHIVE_BYTES_AT_ANY_RATIO = 2**30
ARCHIVE_ENTRIES = 2_000_000
TABLE_BYTES = 512 * 2**20
"""For a workbook, once unpacked."""
TABLE_ROWS = 2_000_000
"""Past this or ``TABLE_BYTES``, only plain CSV and Parquet are read, and only as DATA itself."""
IMAGES_SEARCHED_BY_KEYPOINTS = 2_000_000
"""Among more, near-duplicates are sought by their perceptual hashes."""
WORKBOOK_CELLS = 10_000_000
ANNOTATION_BYTES = 512 * 2**20
SETTINGS_BYTES = 2**20
"""For the YAML file of a YOLO data set."""
FOLDER_DEPTH = 64
"""How many folders deep an image may lie beneath DATA."""
TABLES_IN_A_FOLDER = 1000
MOST_GRADES = 50
MOST_LABELS = 1000
"""Of a model that gives an image several."""
MOST_MASK_CLASSES = 255
