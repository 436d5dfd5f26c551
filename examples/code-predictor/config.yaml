# yaml-language-server: $schema=../../config.schema.json
# Run `python seed.py` first: it writes source/ and data/.
models:
  predictor:
    task: code-predictor
    source: source
    calibration: data/calibration.npy
    evaluation: data/evaluation.npy
graphs:
  predictor: {model: predictor, part: decoder}
releases:
  edge: {target: executorch, graphs: {predictor: fp32}}
