"""Images that lie many to a file, as in WebDataset and Parquet, and are read where they lie."""
