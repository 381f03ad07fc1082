name: kpatch check
description: Find wrapping offsets, oversized grids and unordered atomics in Triton, CUDA and HIP kernels. Needs no GPU.

inputs:
  paths:
    description: Files and folders, one a line.
    default: .
  since:
    description: Report only the findings that this git revision lacks. The checkout must hold it.
    default: ""
  select:
    description: The rules to run, with commas between them. By default, those of the project's settings.
    default: ""
  possible:
    description: If true, include faults that need an unusual layout or size.
    default: "false"
  format:
    description: One of github (annotations), sarif, json and text.
    default: github
  output:
    description: A file to write to, instead of the log.
    default: ""
  fail-on-findings:
    description: If false, only an error of the tool fails the step.
    default: "true"

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: "3.12"
        # The caller's later steps keep their own Python. Ours set LD_LIBRARY_PATH for themselves, since this
        # build finds libpython unaided only in /opt/hostedtoolcache.
        update-environment: false

    - name: Install kpatch
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      # Without -I, a venv.py or pip.py in the checkout would be run.
      run: |
        export LD_LIBRARY_PATH="${PYTHON%/bin/*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        "$PYTHON" -I -m venv "$RUNNER_TEMP/kpatch"
        "$RUNNER_TEMP/kpatch/bin/python" -I -m pip install --quiet "$GITHUB_ACTION_PATH"

    - name: Check kernels
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        INPUT_PATHS: ${{ inputs.paths }}
        INPUT_SINCE: ${{ inputs.since }}
        INPUT_SELECT: ${{ inputs.select }}
        INPUT_POSSIBLE: ${{ inputs.possible }}
        INPUT_FORMAT: ${{ inputs.format }}
        INPUT_OUTPUT: ${{ inputs.output }}
        INPUT_FAIL_ON_FINDINGS: ${{ inputs.fail-on-findings }}
      run: |
        export LD_LIBRARY_PATH="${PYTHON%/bin/*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        for flag in "$INPUT_POSSIBLE" "$INPUT_FAIL_ON_FINDINGS"; do
          if [[ $flag != true && $flag != false ]]; then
            echo "kpatch: possible and fail-on-findings must each be true or false" >&2
            exit 2
          fi
        done
        arguments=("--format=$INPUT_FORMAT")
        if [[ -n $INPUT_SINCE ]]; then arguments+=("--since=$INPUT_SINCE"); fi
        if [[ -n $INPUT_SELECT ]]; then arguments+=("--select=$INPUT_SELECT"); fi
        if [[ $INPUT_POSSIBLE == true ]]; then arguments+=(--possible); fi
        arguments+=(--)
        while IFS= read -r path; do
          if [[ -n $path ]]; then arguments+=("$path"); fi
        done <<< "${INPUT_PATHS//$'\r'/}"
        if [[ -n $INPUT_OUTPUT ]]; then exec > "$INPUT_OUTPUT"; fi
        status=0
        "$RUNNER_TEMP/kpatch/bin/kpatch" check "${arguments[@]}" || status=$?
        if [[ $status == 1 && $INPUT_FAIL_ON_FINDINGS == false ]]; then status=0; fi
        exit "$status"
