# yaml-language-server: $schema=../../config.schema.json
# Run `python train.py` first: it writes runs/ and data/.
models:
  wav2vec2:
    task: ctc
    source: facebook/wav2vec2-base-960h
    revision: 22aad52d435eb6dbaf354bdad9b0da84ce7d6156
    calibration: data/calibration.jsonl
    evaluation: data/evaluation.jsonl
  commands:
    task: model.py:Commands
    checkpoints: {glob: runs/step_*.pt, average_last: 3}
    tokens: data/tokens.txt
    calibration: data/calibration.jsonl
    evaluation: data/evaluation.jsonl
graphs:
  wav2vec2: {model: wav2vec2}
  commands: {model: commands}
releases:
  wav2vec2: {target: onnx, graphs: {wav2vec2: int8}}
  commands:
    target: onnx
    graphs: {commands: int8}
    gates: {cer: 0.15}
    copy_to: app/assets
    copy_as: {model: commands.int8.onnx, tokens: commands-tokens.txt}
