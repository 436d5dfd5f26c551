"""Task `image-choice`: a vision-language model picks one of a question's options in a single pass."""
