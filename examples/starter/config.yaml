# yaml-language-server: $schema=../../config.schema.json
models:
  mine:
    task: model.py:Mine
    checkpoints: {glob: checkpoints/step_*.pt, average_last: 1}
    calibration: data/calibration  # A folder of files, a manifest that names them, or a file of texts.
    evaluation: data/evaluation
graphs:
  net: {model: mine, buckets: [32, 64]}
releases:
  apple: {target: coreml, graphs: {net: fp16}}
  android: {target: onnx, graphs: {net: fp32}}
  edge: {target: executorch, graphs: {net: fp32}}
