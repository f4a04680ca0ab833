from collections.abc import Iterator
from pathlib import Path

import pytest

from coppice import BuildFailedError, Client, Template, models

from .support import small, unique


@pytest.fixture
def name(client: Client) -> Iterator[str]:
    name = unique("python")
    yield name
    client.templates.delete(name)


def test_a_directory_becomes_a_template(name: str, tmp_path: Path) -> None:
    dockerfile = "FROM template://base\nCOPY . /app\nRUN echo built-$((6 * 7))\n"
    files = {"Dockerfile": dockerfile, ".dockerignore": ".*\nDockerfile", ".env": "", "main.py": ""}
    for file, text in files.items():
        (tmp_path / file).write_text(text)
    log: list[models.BuildLine] = []
    build = Template.build(f"{name}:v2", tmp_path, memory_mib=256, on_log=log.append)
    assert (build.state, build.tags) == ("ready", ["v2"])
    assert "built-42" in [it.text for it in log]
    with small(template=f"{name}:v2") as box:
        assert [it.name for it in box.files.list("/app")] == ["main.py"]


def test_a_failed_build_says_why(name: str) -> None:
    with pytest.raises(BuildFailedError, match="no-such-tool") as caught:
        Template.build(name, dockerfile="FROM template://base\nRUN no-such-tool", memory_mib=256)
    assert caught.value.build and caught.value.build.state == "failed"


def test_a_block_cancels_the_build_that_it_started(name: str) -> None:
    dockerfile = "FROM template://base\nRUN sleep 999"
    with Template.start_build(name, dockerfile=dockerfile, memory_mib=256) as build:
        assert build.info.state == "building"
    assert build.refresh().state == "failed"
