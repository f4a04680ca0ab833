"""Evaluation rollouts on a shared dataset, from docs/recipes.md."""

from coppice import Sandbox, Volume

# Each task has a command, which stands in for your agent, and the right answer.
TASKS = [
    ("count", "wc -l </data/sales.csv", "3"),
    ("total", "awk -F, '{ n += $2 } END { print n }' /data/sales.csv", "60"),
    ("best", "sort /data/sales.csv | tail -1 | cut -d, -f1", "figs"),
]


def rollout(branch: Sandbox, task: tuple[str, str, str]) -> bool:
    name, command, expected = task
    answer = branch.run(command, timeout_s=300).stdout.strip()
    branch.files.write(f"/out/{name}.txt", answer)
    branch.run("sync /out", check=True)
    return answer == expected


with Volume.create("eval-data") as data, Volume.create("eval-results") as results:
    data.files.write("/sales.csv", "apples,10\nfigs,30\npears,20\n")
    data.create_version("v1")

    with Sandbox.create(
        memory_mib=256,
        ttl_s=3600,
        volumes=[
            {"volume": "eval-data@v1", "path": "/data"},
            {"volume": "eval-results", "path": "/out"},
        ],
    ) as box:
        # Install tools and start servers here, once for all the rollouts.
        passed = box.map(rollout, TASKS)

    print(f"{sum(passed)} of {len(TASKS)} passed")
    print("The answer to `best` was", results.files.read_text("/best.txt"))
