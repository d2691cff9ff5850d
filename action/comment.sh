#!/usr/bin/env bash
# Posts the comment that check.sh has left, or replaces the one that an earlier push posted.
set -euo pipefail

export MARKER="<!-- kperf check: ${NAME//[^[:alnum:]_.]/_} -->"
body="$RUNNER_TEMP/kperf-comment-body.md"
{
  echo "$MARKER"
  cat "$RUNNER_TEMP/kperf-comment.md"
} > "$body"

issues="repos/$GITHUB_REPOSITORY/issues"
ids=$(gh api --paginate "$issues/$PULL_REQUEST/comments" --jq '.[] | select(.body | startswith(env.MARKER)) | .id')
if [[ -n $ids ]]; then
  gh api --silent --method PATCH "$issues/comments/${ids%%$'\n'*}" --field "body=@$body"
else
  gh api --silent --method POST "$issues/$PULL_REQUEST/comments" --field "body=@$body"
fi
