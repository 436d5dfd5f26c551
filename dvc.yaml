stages:
  calibration+modernbert:
    desc: Measures each norm's input range on the calibration samples, and decides its scale
    cmd: snakemake -j1 results/calibration/modernbert.json
    frozen: true
    deps:
    - data/calibration.txt
    - results/sources/modernbert
    - results/weights/modernbert/model.safetensors
    outs:
    - results/calibration/modernbert.json: {cache: false}
    meta:
      edgekiln: results/records/calibration+modernbert.json
  coreml+encoder_static_fp16:
    desc: 'Writes the package: a function per bucket, and one copy of the weights'
    cmd: snakemake -j1 results/coreml/encoder_static_fp16.mlpackage
    frozen: true
    deps:
    - results/calibration/modernbert.json
    - results/graphs/encoder_static/L128.graph
    - results/graphs/encoder_static/L32.graph
    - results/graphs/encoder_static/L64.graph
    - results/graphs/encoder_static/marker.graph
    - results/programs/coreml/encoder_static_fp16
    - results/weights/modernbert/model.safetensors
    - results/weights/modernbert/provenance.json
    outs:
    - results/coreml/encoder_static_fp16.mlpackage
    meta:
      edgekiln: results/records/coreml+encoder_static_fp16.json
  costs+android:
    desc: Measures size and speed against fp32
    cmd: snakemake -j1 results/costs/android.json
    frozen: true
    deps:
    - results/golden/onnx/encoder_int8
    - results/host/dynamic/encoder
    - results/onnx/encoder_fp32.onnx
    - results/onnx/encoder_fp32.onnx.data
    - results/onnx/encoder_int8.onnx
    - results/onnx/encoder_int8.onnx.data
    outs:
    - results/costs/android.json: {cache: false}
    meta:
      edgekiln: results/records/costs+android.json
  costs+edge:
    desc: Measures size and speed against fp32
    cmd: snakemake -j1 results/costs/edge.json
    frozen: true
    deps:
    - results/executorch/encoder_fp32.pte
    - results/executorch/encoder_int8.pte
    - results/golden/executorch/encoder_int8
    - results/host/dynamic/encoder
    outs:
    - results/costs/edge.json: {cache: false}
    meta:
      edgekiln: results/records/costs+edge.json
  graphs+encoder+dynamic:
    desc: Captures one graph for all lengths, without weights
    cmd: snakemake -j1 results/graphs/encoder/dynamic.pt2
    frozen: true
    deps:
    - results/sources/modernbert
    outs:
    - results/graphs/encoder/dynamic.pt2
    meta:
      edgekiln: results/records/graphs+encoder+dynamic.json
  graphs+encoder_static+L128:
    desc: Captures one bucket's static graph, without weights
    cmd: snakemake -j1 results/graphs/encoder_static/L128.graph
    frozen: true
    deps:
    - results/sources/modernbert
    outs:
    - results/graphs/encoder_static/L128.graph
    meta:
      edgekiln: results/records/graphs+encoder_static+L128.json
  graphs+encoder_static+L32:
    desc: Captures one bucket's static graph, without weights
    cmd: snakemake -j1 results/graphs/encoder_static/L32.graph
    frozen: true
    deps:
    - results/sources/modernbert
    outs:
    - results/graphs/encoder_static/L32.graph
    meta:
      edgekiln: results/records/graphs+encoder_static+L32.json
  graphs+encoder_static+L64:
    desc: Captures one bucket's static graph, without weights
    cmd: snakemake -j1 results/graphs/encoder_static/L64.graph
    frozen: true
    deps:
    - results/sources/modernbert
    outs:
    - results/graphs/encoder_static/L64.graph
    meta:
      edgekiln: results/records/graphs+encoder_static+L64.json
  graphs+encoder_static+marker:
    desc: 'Captures the template: the same graph at a length that no other dimension has'
    cmd: snakemake -j1 results/graphs/encoder_static/marker.graph
    frozen: true
    deps:
    - results/sources/modernbert
    outs:
    - results/graphs/encoder_static/marker.graph
    meta:
      edgekiln: results/records/graphs+encoder_static+marker.json
  host+dynamic+encoder:
    desc: Writes the host's files for a graph that looks tokens up itself
    cmd: snakemake -j1 results/host/dynamic/encoder
    frozen: true
    deps:
    - results/sources/modernbert
    outs:
    - results/host/dynamic/encoder
    meta:
      edgekiln: results/records/host+dynamic+encoder.json
  host+encoder_static_fp16:
    desc: 'Writes what the host code needs beside an artifact: the tokenizer and the embedding table'
    cmd: snakemake -j1 results/host/encoder_static_fp16
    frozen: true
    deps:
    - results/sources/modernbert
    - results/weights/modernbert/model.safetensors
    outs:
    - results/host/encoder_static_fp16
    meta:
      edgekiln: results/records/host+encoder_static_fp16.json
  layouts+modernbert:
    desc: Lists the tensor names and shapes that checkpoints are held against
    cmd: snakemake -j1 results/layouts/modernbert.json
    frozen: true
    deps:
    - results/sources/modernbert
    outs:
    - results/layouts/modernbert.json
    meta:
      edgekiln: results/records/layouts+modernbert.json
  measurements+coreml+encoder_static_fp16:
    desc: Runs the saved artifact through the host code that ships, against the user's own model
    cmd: snakemake -j1 results/measurements/coreml/encoder_static_fp16.json
    frozen: true
    deps:
    - data/calibration.txt
    - data/evaluation.txt
    - results/calibration/modernbert.json
    - results/coreml/encoder_static_fp16.mlpackage
    - results/graphs/encoder_static/L128.graph
    - results/graphs/encoder_static/L32.graph
    - results/graphs/encoder_static/L64.graph
    - results/host/encoder_static_fp16
    - results/sources/modernbert
    - results/weights/modernbert/model.safetensors
    outs:
    - results/measurements/coreml/encoder_static_fp16.json: {cache: false}
    - results/golden/coreml/encoder_static_fp16
    meta:
      edgekiln: results/records/measurements+coreml+encoder_static_fp16.json
  measurements+onnx+encoder_int8:
    desc: Runs the saved artifact through the host code that ships, against the user's own model
    cmd: snakemake -j1 results/measurements/onnx/encoder_int8.json
    frozen: true
    deps:
    - data/calibration.txt
    - data/evaluation.txt
    - results/host/dynamic/encoder
    - results/onnx/encoder_fp32.onnx
    - results/onnx/encoder_fp32.onnx.data
    - results/onnx/encoder_int8.onnx
    - results/onnx/encoder_int8.onnx.data
    - results/quantization/onnx/encoder_int8.json
    - results/sources/modernbert
    - results/weights/modernbert/model.safetensors
    outs:
    - results/measurements/onnx/encoder_int8.json: {cache: false}
    - results/golden/onnx/encoder_int8
    meta:
      edgekiln: results/records/measurements+onnx+encoder_int8.json
  onnx+encoder_fp32:
    desc: Writes the ONNX file
    cmd: snakemake -j1 results/onnx/encoder_fp32.onnx
    frozen: true
    deps:
    - results/programs/onnx/encoder.onnx
    - results/weights/modernbert/model.safetensors
    - results/weights/modernbert/provenance.json
    outs:
    - results/onnx/encoder_fp32.onnx
    - results/onnx/encoder_fp32.onnx.data
    meta:
      edgekiln: results/records/onnx+encoder_fp32.json
  onnx+encoder_int8:
    desc: Writes the ONNX file
    cmd: snakemake -j1 results/onnx/encoder_int8.onnx
    frozen: true
    deps:
    - results/programs/onnx/encoder.onnx
    - results/quantization/onnx/encoder_int8.json
    - results/weights/modernbert/model.safetensors
    - results/weights/modernbert/provenance.json
    outs:
    - results/onnx/encoder_int8.onnx
    - results/onnx/encoder_int8.onnx.data
    meta:
      edgekiln: results/records/onnx+encoder_int8.json
  parity+android:
    desc: Gives the verdict
    cmd: snakemake -j1 results/parity/android.json
    frozen: true
    deps:
    - results/costs/android.json
    - results/diagnoses/android/encoder.json
    - results/measurements/onnx/encoder_int8.json
    metrics:
    - results/parity/android.json: {cache: false}
    meta:
      edgekiln: results/records/parity+android.json
  parity+apple:
    desc: Gives the verdict
    cmd: snakemake -j1 results/parity/apple.json
    frozen: true
    deps:
    - results/diagnoses/apple/encoder_static.json
    - results/measurements/coreml/encoder_static_fp16.json
    metrics:
    - results/parity/apple.json: {cache: false}
    meta:
      edgekiln: results/records/parity+apple.json
  parity+edge:
    desc: Gives the verdict
    cmd: snakemake -j1 results/parity/edge.json
    frozen: true
    deps:
    - results/costs/edge.json
    - results/diagnoses/edge/encoder.json
    - results/measurements/executorch/encoder_int8.json
    metrics:
    - results/parity/edge.json: {cache: false}
    meta:
      edgekiln: results/records/parity+edge.json
  programs+coreml+encoder_static_fp16:
    desc: Converts the template graph to a program without weights
    cmd: snakemake -j1 results/programs/coreml/encoder_static_fp16
    frozen: true
    deps:
    - results/graphs/encoder_static/marker.graph
    outs:
    - results/programs/coreml/encoder_static_fp16
    meta:
      edgekiln: results/records/programs+coreml+encoder_static_fp16.json
  programs+onnx+encoder:
    desc: Converts the dynamic graph, without weights
    cmd: snakemake -j1 results/programs/onnx/encoder.onnx
    frozen: true
    deps:
    - results/graphs/encoder/dynamic.pt2
    outs:
    - results/programs/onnx/encoder.onnx
    meta:
      edgekiln: results/records/programs+onnx+encoder.json
  quantization+onnx+encoder_int8:
    desc: "Chooses each layer's treatment: the cheapest that meet the gate on the calibration samples"
    cmd: snakemake -j1 results/quantization/onnx/encoder_int8.json
    frozen: true
    deps:
    - data/calibration.txt
    - results/graphs/encoder/dynamic.pt2
    - results/sensitivity/modernbert.json
    - results/sources/modernbert
    - results/weights/modernbert/model.safetensors
    outs:
    - results/quantization/onnx/encoder_int8.json: {cache: false}
    meta:
      edgekiln: results/records/quantization+onnx+encoder_int8.json
  release+android:
    desc: Bundles a release that may ship, notes it in its history, and delivers it to `copy_to`
    cmd: snakemake -j1 results/release/android
    frozen: true
    deps:
    - results/comparisons/android.json
    - results/golden/onnx/encoder_int8
    - results/host/dynamic/encoder
    - results/measurements/onnx/encoder_int8.json
    - results/onnx/encoder_int8.onnx
    - results/onnx/encoder_int8.onnx.data
    - results/parity/android.json
    - results/weights/modernbert/provenance.json
    outs:
    - results/release/android
    meta:
      edgekiln: results/records/release+android.json
  release+apple:
    desc: Bundles a release that may ship, notes it in its history, and delivers it to `copy_to`
    cmd: snakemake -j1 results/release/apple
    frozen: true
    deps:
    - results/comparisons/apple.json
    - results/coreml/encoder_static_fp16.mlpackage
    - results/golden/coreml/encoder_static_fp16
    - results/host/encoder_static_fp16
    - results/measurements/coreml/encoder_static_fp16.json
    - results/parity/apple.json
    - results/weights/modernbert/provenance.json
    outs:
    - results/release/apple
    meta:
      edgekiln: results/records/release+apple.json
  release+edge:
    desc: Bundles a release that may ship, notes it in its history, and delivers it to `copy_to`
    cmd: snakemake -j1 results/release/edge
    frozen: true
    deps:
    - results/comparisons/edge.json
    - results/executorch/encoder_int8.pte
    - results/golden/executorch/encoder_int8
    - results/host/dynamic/encoder
    - results/measurements/executorch/encoder_int8.json
    - results/parity/edge.json
    - results/weights/modernbert/provenance.json
    outs:
    - results/release/edge
    meta:
      edgekiln: results/records/release+edge.json
  sensitivity+modernbert:
    desc: Measures what each treatment of each layer adds to the error
    cmd: snakemake -j1 results/sensitivity/modernbert.json
    frozen: true
    deps:
    - data/calibration.txt
    - results/sources/modernbert
    - results/weights/modernbert/model.safetensors
    outs:
    - results/sensitivity/modernbert.json: {cache: false}
    meta:
      edgekiln: results/records/sensitivity+modernbert.json
  sources+modernbert:
    desc: Gathers the architecture and the tokenizer
    cmd: snakemake -j1 results/sources/modernbert
    frozen: true
    outs:
    - results/sources/modernbert
    meta:
      edgekiln: results/records/sources+modernbert.json
  weights+modernbert+model:
    desc: Reads the source's weights, or averages the selected checkpoints
    cmd: snakemake -j1 results/weights/modernbert/model.safetensors
    frozen: true
    deps:
    - results/layouts/modernbert.json
    outs:
    - results/weights/modernbert/model.safetensors
    - results/weights/modernbert/provenance.json: {cache: false}
    meta:
      edgekiln: results/records/weights+modernbert+model.json
  executorch+encoder_fp32:
    desc: 'Writes the program: a method per bucket, and one copy of the weights'
    cmd: snakemake -j1 results/executorch/encoder_fp32.pte
    frozen: true
    deps:
    - results/graphs/encoder/dynamic.pt2
    - results/programs/executorch/encoder_fp32_lowered
    - results/weights/modernbert/model.safetensors
    - results/weights/modernbert/provenance.json
    outs:
    - results/executorch/encoder_fp32.pte
    meta:
      edgekiln: results/records/executorch+encoder_fp32.json
  executorch+encoder_int8:
    desc: 'Writes the program: a method per bucket, and one copy of the weights'
    cmd: snakemake -j1 results/executorch/encoder_int8.pte
    frozen: true
    deps:
    - results/graphs/encoder/dynamic.pt2
    - results/programs/executorch/encoder_int8_lowered
    - results/quantization/executorch/encoder_int8.json
    - results/weights/modernbert/model.safetensors
    - results/weights/modernbert/provenance.json
    outs:
    - results/executorch/encoder_int8.pte
    meta:
      edgekiln: results/records/executorch+encoder_int8.json
  measurements+executorch+encoder_int8:
    desc: Runs the saved artifact through the host code that ships, against the user's own model
    cmd: snakemake -j1 results/measurements/executorch/encoder_int8.json
    frozen: true
    deps:
    - data/calibration.txt
    - data/evaluation.txt
    - results/executorch/encoder_fp32.pte
    - results/executorch/encoder_int8.pte
    - results/host/dynamic/encoder
    - results/quantization/executorch/encoder_int8.json
    - results/sources/modernbert
    - results/weights/modernbert/model.safetensors
    outs:
    - results/measurements/executorch/encoder_int8.json: {cache: false}
    - results/golden/executorch/encoder_int8
    meta:
      edgekiln: results/records/measurements+executorch+encoder_int8.json
  quantization+executorch+encoder_int8:
    desc: "Chooses each layer's treatment: the cheapest that meet the gate on the calibration samples"
    cmd: snakemake -j1 results/quantization/executorch/encoder_int8.json
    frozen: true
    deps:
    - data/calibration.txt
    - results/graphs/encoder/dynamic.pt2
    - results/sensitivity/modernbert.json
    - results/sources/modernbert
    - results/weights/modernbert/model.safetensors
    outs:
    - results/quantization/executorch/encoder_int8.json: {cache: false}
    meta:
      edgekiln: results/records/quantization+executorch+encoder_int8.json
  programs+executorch+encoder_fp32:
    desc: Notes the weights' shapes and each layer's treatment, which most new checkpoints leave as they were
    cmd: snakemake -j1 results/programs/executorch/encoder_fp32.json
    frozen: true
    deps:
    - results/graphs/encoder/dynamic.pt2
    - results/weights/modernbert/model.safetensors
    - results/weights/modernbert/provenance.json
    outs:
    - results/programs/executorch/encoder_fp32.json
    meta:
      edgekiln: results/records/programs+executorch+encoder_fp32.json
  programs+executorch+encoder_fp32_lowered:
    desc: Lowers the graphs with placeholders for weights
    cmd: snakemake -j1 results/programs/executorch/encoder_fp32_lowered
    frozen: true
    deps:
    - results/graphs/encoder/dynamic.pt2
    - results/programs/executorch/encoder_fp32.json
    outs:
    - results/programs/executorch/encoder_fp32_lowered
    meta:
      edgekiln: results/records/programs+executorch+encoder_fp32_lowered.json
  programs+executorch+encoder_int8:
    desc: Notes the weights' shapes and each layer's treatment, which most new checkpoints leave as they were
    cmd: snakemake -j1 results/programs/executorch/encoder_int8.json
    frozen: true
    deps:
    - results/graphs/encoder/dynamic.pt2
    - results/quantization/executorch/encoder_int8.json
    - results/weights/modernbert/model.safetensors
    - results/weights/modernbert/provenance.json
    outs:
    - results/programs/executorch/encoder_int8.json
    meta:
      edgekiln: results/records/programs+executorch+encoder_int8.json
  programs+executorch+encoder_int8_lowered:
    desc: Lowers the graphs with placeholders for weights
    cmd: snakemake -j1 results/programs/executorch/encoder_int8_lowered
    frozen: true
    deps:
    - results/graphs/encoder/dynamic.pt2
    - results/programs/executorch/encoder_int8.json
    outs:
    - results/programs/executorch/encoder_int8_lowered
    meta:
      edgekiln: results/records/programs+executorch+encoder_int8_lowered.json
  comparisons+apple:
    desc: Holds a release that has passed against the version that has shipped
    cmd: snakemake -j1 results/comparisons/apple.json
    frozen: true
    deps:
    - data/evaluation.txt
    - history/apple/799d42120739.json
    - results/coreml/encoder_static_fp16.mlpackage
    - results/golden/coreml/encoder_static_fp16
    - results/host/encoder_static_fp16
    - results/measurements/coreml/encoder_static_fp16.json
    - results/parity/apple.json
    - results/sources/modernbert
    - results/weights/modernbert/provenance.json
    outs:
    - results/comparisons/apple.json
    meta:
      edgekiln: results/records/comparisons+apple.json
  diagnoses+apple+encoder_static:
    desc: Finds the stage and the module at fault in a graph that misses the release's gates
    cmd: snakemake -j1 results/diagnoses/apple/encoder_static.json
    frozen: true
    deps:
    - data/calibration.txt
    - data/evaluation.txt
    - results/calibration/modernbert.json
    - results/coreml/encoder_static_fp16.mlpackage
    - results/graphs/encoder_static/L128.graph
    - results/graphs/encoder_static/L32.graph
    - results/graphs/encoder_static/L64.graph
    - results/host/encoder_static_fp16
    - results/measurements/coreml/encoder_static_fp16.json
    - results/sources/modernbert
    - results/weights/modernbert/model.safetensors
    outs:
    - results/diagnoses/apple/encoder_static.json: {cache: false}
    meta:
      edgekiln: results/records/diagnoses+apple+encoder_static.json
  diagnoses+edge+encoder:
    desc: Finds the stage and the module at fault in a graph that misses the release's gates
    cmd: snakemake -j1 results/diagnoses/edge/encoder.json
    frozen: true
    deps:
    - data/calibration.txt
    - data/evaluation.txt
    - results/executorch/encoder_fp32.pte
    - results/executorch/encoder_int8.pte
    - results/host/dynamic/encoder
    - results/measurements/executorch/encoder_int8.json
    - results/quantization/executorch/encoder_int8.json
    - results/sources/modernbert
    - results/weights/modernbert/model.safetensors
    outs:
    - results/diagnoses/edge/encoder.json: {cache: false}
    meta:
      edgekiln: results/records/diagnoses+edge+encoder.json
  comparisons+android:
    desc: Holds a release that has passed against the version that has shipped
    cmd: snakemake -j1 results/comparisons/android.json
    frozen: true
    deps:
    - data/evaluation.txt
    - history/android/4d1e0e64f53a.json
    - results/golden/onnx/encoder_int8
    - results/host/dynamic/encoder
    - results/measurements/onnx/encoder_int8.json
    - results/onnx/encoder_int8.onnx
    - results/onnx/encoder_int8.onnx.data
    - results/parity/android.json
    - results/sources/modernbert
    - results/weights/modernbert/provenance.json
    outs:
    - results/comparisons/android.json
    meta:
      edgekiln: results/records/comparisons+android.json
  comparisons+edge:
    desc: Holds a release that has passed against the version that has shipped
    cmd: snakemake -j1 results/comparisons/edge.json
    frozen: true
    deps:
    - data/evaluation.txt
    - history/edge/0da23c0f74b6.json
    - results/executorch/encoder_int8.pte
    - results/golden/executorch/encoder_int8
    - results/host/dynamic/encoder
    - results/measurements/executorch/encoder_int8.json
    - results/parity/edge.json
    - results/sources/modernbert
    - results/weights/modernbert/provenance.json
    outs:
    - results/comparisons/edge.json
    meta:
      edgekiln: results/records/comparisons+edge.json
  diagnoses+android+encoder:
    desc: Finds the stage and the module at fault in a graph that misses the release's gates
    cmd: snakemake -j1 results/diagnoses/android/encoder.json
    frozen: true
    deps:
    - data/calibration.txt
    - data/evaluation.txt
    - results/host/dynamic/encoder
    - results/measurements/onnx/encoder_int8.json
    - results/onnx/encoder_fp32.onnx
    - results/onnx/encoder_fp32.onnx.data
    - results/onnx/encoder_int8.onnx
    - results/onnx/encoder_int8.onnx.data
    - results/quantization/onnx/encoder_int8.json
    - results/sources/modernbert
    - results/weights/modernbert/model.safetensors
    outs:
    - results/diagnoses/android/encoder.json: {cache: false}
    meta:
      edgekiln: results/records/diagnoses+android+encoder.json
