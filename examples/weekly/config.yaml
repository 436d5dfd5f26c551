# yaml-language-server: $schema=../../config.schema.json
# Run `python train.py` first, and again for each further week: it writes data/ and a checkpoint under run/.
models:
  router:
    source: sentence-transformers/all-MiniLM-L6-v2
    revision: 1110a243fdf4706b3f48f1d95db1a4f5529b4d41
    checkpoints: run/checkpoint-*
    head: sequence-classification
    labels: [billing, delivery, account]
    calibration: data/calibration.csv
    evaluation: data/evaluation.csv
graphs:
  encoder: {model: router, max_length: 64, truncate: true}
releases:
  android: {target: onnx, graphs: {encoder: fp32}, copy_to: app/assets}
