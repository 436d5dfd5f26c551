# yaml-language-server: $schema=../../config.schema.json
models:
  resnet:
    task: model.py:Classifier
    source: microsoft/resnet-50  # The weights. For your own: checkpoints: runs/step_*.pt
    revision: 34c2154c194f829b11125337b98c8f5f9965ff19
    calibration: data/calibration
    evaluation: data/evaluation
graphs:
  classifier: {model: resnet, buckets: [1]}  # No input has a length, so there is one function.
releases:
  apple: {target: coreml, graphs: {classifier: fp16}}
  android: {target: onnx, graphs: {classifier: fp32}}
  edge: {target: executorch, graphs: {classifier: fp32}}
