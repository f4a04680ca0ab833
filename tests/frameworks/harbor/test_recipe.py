import json
import os
import subprocess
import sys
from pathlib import Path

import httpx


def test_the_tasks_own_solution_earns_the_reward(tmp_path: Path) -> None:
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    recipe = Path(__file__).with_name("recipe.sh")
    try:
        subprocess.run(
            ["sh", "-e", recipe],
            cwd=tmp_path,
            env=os.environ | {"PATH": path},
            check=True,
        )
    finally:
        delete_the_tasks_template()

    [trial] = tmp_path.glob("jobs/*/*/result.json")
    result = json.loads(trial.read_text())
    assert result["exception_info"] is None
    assert result["verifier_result"]["rewards"] == {"reward": 1}


def delete_the_tasks_template() -> None:
    """Later tests share the server."""
    url = f"{os.environ['COPPICE_URL']}/v1/templates"
    headers = {"authorization": f"Bearer {os.environ['COPPICE_API_KEY']}"}
    for template in httpx.get(url, headers=headers).json()["items"]:
        if template["name"].startswith("harbor-"):
            httpx.delete(f"{url}/{template['name']}", headers=headers)
