"""Rewrites static graphs. A rewrite gives the nodes that stand in for one node, and is listed under its operator."""
