# yaml-language-server: $schema=../../config.schema.json
models:
  t5:
    task: seq2seq
    source: google-t5/t5-small
    revision: df1b051c49625cf57a3d0d8d3863ed4d13564fe4
    generation: {prefix: "translate English to German: "}
    calibration: data/calibration.tsv
    evaluation: data/evaluation.tsv
graphs:
  encoder: {model: t5, part: encoder, buckets: [24, 48]}
  decoder: {model: t5, part: decoder, cache_length: 64}
releases:
  apple: {target: coreml, graphs: {encoder: fp16, decoder: fp16}, gates: {text_agreement: 0.95}}
  android: {target: onnx, graphs: {encoder: int8, decoder: int8}}
  edge: {target: executorch, graphs: {encoder: int8, decoder: int8}}
