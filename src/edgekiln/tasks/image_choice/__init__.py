"""Implements task `image-choice`, in which a vision-language model picks one of a question's options."""
