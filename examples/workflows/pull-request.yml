# Annotates the findings that a pull request brings, and fails if there are any. It works for forks too.
# Replace OWNER/kpatch and REVISION with the repository and the commit that you take kpatch from.
name: Check kernels

on: pull_request

permissions:
  contents: read

jobs:
  kpatch:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          # The checkout is the merge into the base branch, so its first parent is the base.
          fetch-depth: 2
          persist-credentials: false
      - uses: OWNER/kpatch@REVISION
        with:
          since: HEAD^1
