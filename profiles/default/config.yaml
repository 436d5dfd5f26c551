# Snakemake reads this whenever it runs in the project.
# The default scheduler starts an ILP solver for every round of jobs.
scheduler: greedy
