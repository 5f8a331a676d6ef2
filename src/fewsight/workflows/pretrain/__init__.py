"""``pretrain`` trains one encoder, and scores it against its start."""
