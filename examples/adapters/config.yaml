# yaml-language-server: $schema=../../config.schema.json
# Run `python train.py` first: it writes runs/ and data/.
models:
  dates:
    source: sentence-transformers/all-MiniLM-L6-v2
    revision: 1110a243fdf4706b3f48f1d95db1a4f5529b4d41
    adapter: runs/dates/step_120
    head: token-classification
    labels: [O, B-DATE, I-DATE]
  money:
    source: sentence-transformers/all-MiniLM-L6-v2
    revision: 1110a243fdf4706b3f48f1d95db1a4f5529b4d41
    adapter: runs/money/step_120
    head: token-classification
    labels: [O, B-MONEY, I-MONEY]
graphs:
  dates: {model: dates, buckets: [32, 96], embedding: graph}
  money: {model: money, buckets: [32, 96], embedding: graph}
releases:
  dates: {target: coreml, graphs: {dates: fp16}}
  money: {target: coreml, graphs: {money: fp16}}
