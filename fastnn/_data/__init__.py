"""Input data: tables, labels, datasets and the encoding of raw columns."""
