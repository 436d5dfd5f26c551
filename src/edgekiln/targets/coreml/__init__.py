"""Builds Core ML packages by converting once and linking each checkpoint's weights, and runs them."""
