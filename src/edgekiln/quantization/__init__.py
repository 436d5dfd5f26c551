"""Finds out which layers can lose precision and how, with one analysis and one search for all targets."""
