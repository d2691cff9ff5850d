#!/usr/bin/env bash
# Stores a commit's runs, checks them, and leaves the comment in $RUNNER_TEMP. It exits as `kperf check` does.
set -euo pipefail

comment="$RUNNER_TEMP/kperf-comment.md"
# If anything below fails, an earlier "passed" must not stay on the pull request.
printf '## kperf check: error\n\nThe measurement or the check failed. See the log of the job.\n' > "$comment"

# Unmerged code must never become a baseline, so it is stored in a copy. A scheduled run is on the default branch.
if [[ $GITHUB_EVENT_NAME != schedule ]] &&
  [[ $GITHUB_EVENT_NAME == pull_request* || $GITHUB_REF != "refs/heads/$DEFAULT_BRANCH" ]]; then
  copy="$(mktemp -d "$RUNNER_TEMP/kperf-XXXXXX")/copy.db"
  kperf copy "$copy"
  export KPERF_DB="$copy"
fi

status=0
if bash -euo pipefail -c "$MEASURE"; then
  kperf check --commit="$COMMIT" --min-change="$MIN_CHANGE" ${BUDGETS:+"--budgets=$BUDGETS"} --markdown "$comment" ||
    status=$?
else
  status=2
fi
cat "$comment" >> "$GITHUB_STEP_SUMMARY"
echo "status=$status" >> "$GITHUB_OUTPUT"
exit "$status"
