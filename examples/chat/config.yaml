# yaml-language-server: $schema=../../config.schema.json
models:
  smol:
    task: causal-lm
    source: HuggingFaceTB/SmolLM2-135M-Instruct
    revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
    generation: {chat: true, max_new_tokens: 16}
graphs:
  decoder: {model: smol, part: decoder, buckets: [128], cache_length: 512, quantization: {budget_mb: 90}}
releases:
  android: {target: onnx, runtime: genai, graphs: {decoder: int4}}
  edge: {target: executorch, runtime: llm-runner, graphs: {decoder: int4}}
  apple: {target: coreml, graphs: {decoder: int4}}
