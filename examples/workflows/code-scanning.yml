# Sends every finding to code scanning, which works out for itself which of them a pull request adds.
# Replace OWNER/kpatch and REVISION with the repository and the commit that you take kpatch from.
name: Scan kernels

on:
  pull_request:
  push:
    branches: [main]

permissions:
  actions: read
  contents: read
  security-events: write

jobs:
  kpatch:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: OWNER/kpatch@REVISION
        with:
          format: sarif
          output: ${{ runner.temp }}/kpatch.sarif
          fail-on-findings: false
      - uses: github/codeql-action/upload-sarif@v4
        with:
          sarif_file: ${{ runner.temp }}/kpatch.sarif
          category: kpatch
