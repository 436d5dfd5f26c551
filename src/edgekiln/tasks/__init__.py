"""What a model computes and how that is scored. A task knows no target."""
