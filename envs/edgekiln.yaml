# The environment of every job under `snakemake --sdm conda`.
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  # Snakemake copies this file alone, so it cannot refer to requirements.txt.
  - pip:
      - coremltools==9.0
      - dvc==3.68.0
      - executorch==1.5.1
      - huggingface-hub==2.8.0
      - jinja2==3.1.6
      - jiwer==4.0.0
      - kaldi-native-fbank==1.23.0
      - numpy==2.4.6
      - onnx-ir==1.2.0
      - onnx==1.24.0
      - onnxruntime-genai==0.18.0
      - onnxruntime==1.32.0
      - onnxscript==0.7.2
      - peft==0.22.0
      - pillow==13.0.0
      - protobuf==7.37.1
      - pydantic==2.14.4
      - pyyaml==6.0.5
      - rich==15.0.0
      - ruamel.yaml==0.19.1
      - sacrebleu==2.6.0
      - safetensors==0.8.0
      - sentence-transformers==6.3.0
      - sherpa-onnx==2.0.4
      - soundfile==0.14.0
      - soxr==1.2.0
      - tokenizers==0.23.3
      - torch==2.13.0
      - torchao==0.18.0
      - transformers==5.27.1
      - xxhash==4.1.0
