name: kperf check
description: Measures GPU kernels, fails on a regression, and keeps one pull request comment up to date.

inputs:
  database:
    description: The team's database, as a path on the runner or a postgresql:// URL.
    required: true
  measure:
    description: Shell commands that store this commit's runs, such as `kperf ingest results --commit "$GITHUB_SHA"`.
    required: true
  commit:
    description: The commit to check.
    default: ${{ github.sha }}
  budgets:
    description: A TOML file of budgets.
    default: ""
  min-change:
    description: The smallest change that matters, in percent.
    default: "2"
  name:
    description: Tells the comments of several checks apart, such as one for each GPU.
    default: kperf
  token:
    description: A token that may write to pull requests.
    default: ${{ github.token }}

outputs:
  status:
    description: The exit code of `kperf check`. 0 is a pass, 1 a regression, 2 an error and 3 too little evidence.
    value: ${{ steps.check.outputs.status }}

runs:
  using: composite
  steps:
    - name: Install kperf
      shell: bash
      run: |
        python3 -m venv "$RUNNER_TEMP/kperf-venv"
        "$RUNNER_TEMP/kperf-venv/bin/pip" install --quiet "${GITHUB_ACTION_PATH%/*}[postgres]"
        # Only kperf goes on the path, so the benchmarks keep their own Python.
        mkdir -p "$RUNNER_TEMP/kperf-bin"
        ln -sf "$RUNNER_TEMP/kperf-venv/bin/kperf" "$RUNNER_TEMP/kperf-bin/kperf"
        echo "$RUNNER_TEMP/kperf-bin" >> "$GITHUB_PATH"
    - name: Measure and check
      id: check
      shell: bash
      env:
        KPERF_DB: ${{ inputs.database }}
        MEASURE: ${{ inputs.measure }}
        COMMIT: ${{ inputs.commit }}
        BUDGETS: ${{ inputs.budgets }}
        MIN_CHANGE: ${{ inputs.min-change }}
        DEFAULT_BRANCH: ${{ github.event.repository.default_branch }}
      run: bash "$GITHUB_ACTION_PATH/check.sh"
    - name: Update the comment
      if: ${{ !cancelled() && github.event.pull_request.number }}
      continue-on-error: true  # a fork's token may not write, and that must not change the verdict
      shell: bash
      env:
        GH_TOKEN: ${{ inputs.token }}
        NAME: ${{ inputs.name }}
        PULL_REQUEST: ${{ github.event.pull_request.number }}
      run: bash "$GITHUB_ACTION_PATH/comment.sh"
