"""States the limits on the size of an input, which all tasks and targets share."""

MAX_CHARACTERS = 1_000_000  # Of one text. Tokenizing takes over a hundred bytes of memory for each.
USUAL_LENGTH = 512  # Of a dynamic length, unless a setting or a sample asks for more.
MAX_LENGTH = 16_384  # The Neural Engine's reported limit for one axis.
