# yaml-language-server: $schema=../../config.schema.json
models:
  smol:
    task: causal-lm
    source: HuggingFaceTB/SmolLM2-135M-Instruct
    revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
    generation: {chat: true, max_new_tokens: 16}
graphs:
  decoder: {model: smol, part: decoder, buckets: [48], cache_length: 128}
releases:
  apple: {target: coreml, graphs: {decoder: fp16}}
  android: {target: onnx, graphs: {decoder: int8}, gates: {label_agreement: 0.95}}
  edge: {target: executorch, graphs: {decoder: int8}, gates: {label_agreement: 0.95}}
