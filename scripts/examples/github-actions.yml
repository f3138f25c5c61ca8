# Copy to .github/workflows/ and set TOOL. Hosted runners have no GPU that Apple's plugin can use, so this
# tests your code on the CPU. Pin TensorFlow in requirements.txt, so that it is the release your Macs have.
name: Test

on: [push, pull_request]

permissions:
  contents: read

env:
  TOOL: git+https://example.com/your-copy-of/tfmetal-setup@v0.4.0

jobs:
  test:
    strategy:
      matrix:
        runner: [ubuntu-24.04, macos-15]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install tfmetal-setup
        run: python -m pip install --quiet "$TOOL"
      - name: Fail if these pins would cost a Mac its GPU
        run: tfmetal-setup plan -r requirements.txt --macos 15 --chip M1 --device gpu
      - name: Build and check the environment
        run: |
          tfmetal-setup create "$RUNNER_TEMP/venv" -r requirements.txt
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
      - name: Run the project's tests
        run: python -m unittest
