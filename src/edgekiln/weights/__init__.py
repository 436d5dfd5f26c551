"""Reading, selecting, averaging and merging weights."""
