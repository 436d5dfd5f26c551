rule report:
    """Lets the page for people be a target. It is filled as this job ends, and again as any run ends."""
    input:
        kiln.verdicts,
    output:
        touch("results/report.html"),
    localrule: True
    message:
        "Writing the report"
