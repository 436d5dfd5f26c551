"""Bundles, checks and delivers a release."""
