# snakemake --profile profiles/slurm
# Each rule declares its threads, memory and run time. Add your site's account and partition:
#   default-resources: {slurm_account: ..., slurm_partition: ...}
executor: slurm
jobs: 16
latency-wait: 60
