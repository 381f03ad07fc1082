# Once a week, checks patches on a GPU and opens or updates pull requests with those that pass.
# Replace OWNER/kpatch and REVISION with the repository and the commit that you take kpatch from.
name: Patch kernels

# The checks run the repository's kernels on your machine, so do not add pull_request here.
on:
  schedule:
    - cron: "23 4 * * 1"
  workflow_dispatch:

permissions:
  contents: write
  pull-requests: write

concurrency: kpatch-bot

jobs:
  kpatch:
    # Add the label of your GPU runners. Checking C++ also needs nvcc or hipcc there.
    runs-on: [self-hosted, linux]
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          # Otherwise the token stays on disk, where the code under test could read it.
          persist-credentials: false
      - name: Install kpatch
        # Add the versions of torch and triton that your project uses.
        run: |
          python3 -m venv "$RUNNER_TEMP/kpatch"
          "$RUNNER_TEMP/kpatch/bin/pip" install --quiet "kpatch[gpu] @ git+https://github.com/OWNER/kpatch@REVISION"
      - name: Open pull requests
        env:
          # Optional. What GITHUB_TOKEN pushes does not start your other workflows by itself.
          KPATCH_TOKEN: ${{ secrets.KPATCH_TOKEN || github.token }}
        run: |
          "$RUNNER_TEMP/kpatch/bin/kpatch" pr --max-open 3 --report "$RUNNER_TEMP/kpatch.json"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: kpatch-report
          path: ${{ runner.temp }}/kpatch.json
