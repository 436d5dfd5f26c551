# yaml-language-server: $schema=../../config.schema.json
# For the Snakefile's own rules.
lr: 0.01
steps: 200

models:
  waves:
    task: model.py:Waves
    checkpoints: {glob: run/step_*.pt, after: run, average_last: 2}
    calibration: data/calibration  # These two are outputs of a rule as well.
    evaluation: data/evaluation
graphs:
  net: {model: waves, buckets: [64]}
releases:
  android: {target: onnx, graphs: {net: fp32}, gates: {score: 0.9}}
