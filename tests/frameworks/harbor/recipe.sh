#!/bin/sh
mkdir -p answer/environment answer/solution answer/tests
echo 'Write the result of 6 * 7 to /app/answer.' >answer/instruction.md
printf '[environment]\ncpus = 1\nmemory_mb = 512\n' >answer/task.toml
printf 'FROM e2bdev/base\nWORKDIR /app\n' >answer/environment/Dockerfile
printf '#!/bin/sh\necho 42 >/app/answer\n' >answer/solution/solve.sh
printf '#!/bin/sh\ngrep -cx 42 /app/answer >/logs/verifier/reward.txt\n' >answer/tests/test.sh

harbor run --path answer --agent oracle --env e2b
