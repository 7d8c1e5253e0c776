"""Orders a dataset's rows for training, records a position in that order, and reads the rows. It needs no torch."""
