"""Renders results/report.html, which is one page for people with nothing to fetch and no script."""
