# yaml-language-server: $schema=config.schema.json
models:
  modernbert:
    task: text-encoder
    source: answerdotai/ModernBERT-base
    revision: 8949b909ec900327062f0ebf497f51aef5e6f0c8
    calibration: data/calibration.txt
    evaluation: data/evaluation.txt
graphs:
  encoder_static: {model: modernbert, part: encoder, buckets: [32, 64, 128]}
  encoder: {model: modernbert, part: encoder}
releases:
  apple: {target: coreml, graphs: {encoder_static: fp16}}
  android: {target: onnx, graphs: {encoder: int8}, gates: {size_ratio: 0.35}}
  edge: {target: executorch, graphs: {encoder: int8}, gates: {size_ratio: 0.35, rel_l2_mean: 0.04}}
