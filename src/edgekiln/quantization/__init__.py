"""Which layers can lose precision, and how: one analysis, one search, and the arithmetic that all targets share."""
