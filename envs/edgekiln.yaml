# The environment of every job under `snakemake --sdm conda`.
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  # Snakemake copies this file alone, so it cannot refer to requirements.txt.
  - pip:
      - coremltools==9.0
      - dvc==3.67.1
      - huggingface-hub==2.8.0
      - numpy==2.4.6
      - peft==0.22.0
      - protobuf==7.37.1
      - pydantic==2.14.4
      - pyyaml==6.0.5
      - ruamel.yaml==0.19.1
      - safetensors==0.8.0
      - tokenizers==0.23.3
      - torch==2.13.0
      - transformers==5.27.1
      - xxhash==4.1.0
