"""Builds assets for Apple's Core AI, which is a beta, and runs them."""
