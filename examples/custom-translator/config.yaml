# yaml-language-server: $schema=../../config.schema.json
# Run `python train.py` first: it writes source/, runs/ and data/.
models:
  kanji:
    task: task.py:Kanji
    source: source
    checkpoints: {glob: runs/step_*.pt, average_last: 2}
    generation: {length_ratio: 3}
    calibration: data/calibration.jsonl
    evaluation: data/evaluation.jsonl
graphs:
  encoder: {model: kanji, part: encoder, buckets: [6, 12]}
  decoder: {model: kanji, part: decoder, cache_length: 32}
releases:
  apple: {target: coreml, graphs: {encoder: fp16, decoder: fp16}, gates: {chrf: 80}}
  android: {target: onnx, graphs: {encoder: fp32, decoder: int8}, gates: {chrf: 80}}
  edge: {target: executorch, graphs: {encoder: fp32, decoder: fp32}, gates: {chrf: 80}}
