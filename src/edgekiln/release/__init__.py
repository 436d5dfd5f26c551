"""Bundling, checking and delivering a release."""
