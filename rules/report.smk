rule report:
    """The page for people. Every run writes it as it ends, after a failure too; this rule lets it be a target."""
    input:
        kiln.verdicts,
    output:
        touch(paths.REPORT),
    localrule: True
    message:
        "Writing the report"
