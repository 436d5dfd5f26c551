# Untested: this workflow has not been run on GitHub, and the macOS job has not run on any Mac.
name: CI
on: [push, pull_request]
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.11", cache: pip, cache-dependency-path: envs/*.txt}
      - run: .ci/run
  apple-parity:
    # On macOS the same `measure` job uses Apple's runtime in place of the executor.
    runs-on: macos-15
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.11", cache: pip, cache-dependency-path: envs/*.txt}
      - run: make
      - run: grep -q 'Apple Core ML runtime' results/parity/apple.json
      - run: .venv/bin/edgekiln verify apple
      # The only place where the Swift package's adapters are compiled and run.
      - run: swift run --package-path clients/swift Driver results/release/apple
      - uses: actions/upload-artifact@v4
        if: always()
        with: {name: parity, path: results/parity/apple.json}
