"""results/report.html: one page for people, with nothing to fetch and no script."""
