rule report:
    """Lets the page for people be a target. Every run writes it as it ends, after a failure too."""
    input:
        kiln.verdicts,
    output:
        touch("results/report.html"),
    localrule: True
    message:
        "Writing the report"
