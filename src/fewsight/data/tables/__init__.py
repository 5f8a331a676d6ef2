"""Label tables: CSV, TSV and xlsx, as people save them."""
