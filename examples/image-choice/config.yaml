# yaml-language-server: $schema=../../config.schema.json
models:
  smolvlm:
    task: image-choice
    source: HuggingFaceTB/SmolVLM-256M-Instruct
    revision: d039ab0d4b9311b617e8ffec1d06c8464364aeb3
    choice:
      answer_prefix: " Answer:"  # How this model was trained to begin.
      processor: {do_image_splitting: false}  # 64 tokens an image, in place of about 1,000.
    calibration: data/calibration.jsonl
    evaluation: data/evaluation.jsonl
graphs:
  vision: {model: smolvlm, part: vision, buckets: [1024]}
  text:
    model: smolvlm
    part: text
    buckets: [128, 192]
    # Wholly in fp16, rounding moves a probability by up to about 0.03, which is the gate.
    coreml: {fp32_modules: ["model.text_model.layers.2?"]}
releases:
  apple: {target: coreml, graphs: {vision: fp32, text: fp16}, gates: {score: 0.6}}
