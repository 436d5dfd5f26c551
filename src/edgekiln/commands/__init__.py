"""The edgekiln command."""
