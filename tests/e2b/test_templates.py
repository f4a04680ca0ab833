"""Building templates, and their tags. They build on `base`, which is cached."""

import os
from collections.abc import Iterator
from pathlib import Path

import httpx
import pytest
from conftest import MEMORY_MB, Create
from e2b import BuildException, BuildInfo, SandboxException, Template, wait_for_port

AWKWARD = 'it\'s "$(here)"\n\\ <<END'


@pytest.fixture(scope="module")
def log() -> list[str]:
    return []


@pytest.fixture(scope="module")
def built(
    tmp_path_factory: pytest.TempPathFactory, log: list[str]
) -> Iterator[BuildInfo]:
    folder = tmp_path_factory.mktemp("context")
    for name in ("a.txt", "b.py", "deep/c.txt"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)
    template = (
        Template(folder)
        .from_template("base")
        .copy("b.py", "my $tool", user="root", mode=0o751)
        .copy("**/*.txt", "/srv/texts")
        .set_envs({"AWKWARD": AWKWARD, "MORE": "$PATH:more"})
        .run_cmd("whoami > /by; echo $((6 * 7)) is said", user="root")
        .set_start_cmd("cd /srv && python3 -m http.server 8000", wait_for_port(8000))
    )
    yield Template.build(
        template,
        "site:v1",
        tags=["default"],
        memory_mb=MEMORY_MB,
        on_build_logs=lambda entry: log.append(entry.message),
    )
    assert [Template.delete("site"), Template.delete("site")] == [True, False]


def test_a_sandbox_has_what_the_steps_made(built: BuildInfo, create: Create) -> None:
    sandbox = create(template=built.template_id)
    facts = """echo $USER $PWD $(cat /by) ${MORE##*/}; stat -c '%U %a' 'my $tool'
               find /srv/texts -type f -printf '%P %u\\n' | sort
               curl -s localhost:8000/texts/deep/c.txt; echo; echo -n "$AWKWARD" """
    assert sandbox.commands.run(facts).stdout.split("\n", 5) == [
        "user /home/user root bin:more",
        "root 751",
        "a.txt user",
        "deep/c.txt user",
        "deep/c.txt",
        AWKWARD,
    ]
    assert sandbox.get_info().template_id == "site"


def test_the_log_is_read_once_and_again(built: BuildInfo, log: list[str]) -> None:
    assert log.count("42 is said") == 1
    whole, rest = (Template.get_build_status(built, offset) for offset in (0, 2))
    assert whole.status == "ready" and whole.logs[2:] == rest.logs != []


def test_tags_lead_to_their_build(built: BuildInfo, create: Create) -> None:
    assert Template.assign_tags("site:v1", ["stable"]).build_id == built.build_id
    Template.remove_tags("site", ["v1"])
    tags = {tag.tag: tag.build_id for tag in Template.get_tags("site")}
    assert tags == {"default": built.build_id, "stable": built.build_id}
    assert Template.exists("site:stable") and not Template.exists("site:v1")
    for tag in ("stable", built.build_id):
        assert create(template=f"site:{tag}").files.exists("/by")
    for bad in (":x", "x:"):
        with pytest.raises(Exception, match="400"):
            Template.assign_tags("site", [bad])


def test_it_is_listed_beside_the_built_in_ones(built: BuildInfo) -> None:
    pages, names = Template.list(limit=1), []
    while pages.has_next:
        names += [template.template_id for template in pages.next_items()]
    assert names == sorted(names) and {"base", "code-interpreter-v1", "site"} <= {
        *names
    }
    default = Template.get_info("site").default_build
    assert (default.build_id, default.memory_mb) == (built.build_id, MEMORY_MB)
    assert Template.exists("e2bdev/base") and not Template.exists("absent")


def test_a_failure_points_to_its_step_and_moves_no_tag(built: BuildInfo) -> None:
    template = Template().from_template("base")
    template = template.run_cmd("echo no good >&2; exit 3")
    template = template.run_cmd("true")
    with pytest.raises(BuildException, match=r"(?s)^step 1, .*3.*no good") as failure:
        Template.build(template, "site", memory_mb=MEMORY_MB)
    assert "exit 3" in str(failure.traceback[-1].statement)
    failed = Template.list_builds("site", statuses=["error"]).next_items()
    assert [build.tags for build in failed] == [[]]
    assert Template.get_info("site").default_build.build_id == built.build_id


def test_what_cannot_be_built_is_refused_at_once(tmp_path: Path) -> None:
    base = Template(tmp_path).from_template("base")
    for template, name, cause in [
        (base, "a/b", "a template's name"),
        (base, "base", "built in"),
        (Template().from_template("absent"), "new", "no template absent"),
        (Template().from_template("base").set_user("a\nb"), "new", "step 1, USER"),
    ]:
        with pytest.raises(BuildException, match=cause):
            Template.build(template, name)
    assert not Template.exists("new")


def test_a_template_and_a_snapshot_never_share_a_name(
    built: BuildInfo, create: Create
) -> None:
    sandbox = create()
    for name in ("site", "base:mine"):
        with pytest.raises(SandboxException, match="cannot share a name"):
            sandbox.create_snapshot(name=name)
    saved = sandbox.create_snapshot(name="saved:v1")
    with pytest.raises(BuildException, match="cannot share a name"):
        Template.build(Template().from_template("base"), "saved")
    assert Template.delete(saved.snapshot_id)


def test_an_upload_needs_the_url_as_it_was_signed() -> None:
    def offer() -> dict[str, object]:
        url = f"{os.environ['E2B_API_URL']}/templates/any/files/abc"
        return httpx.get(url, headers={"X-API-Key": os.environ["E2B_API_KEY"]}).json()

    url = str(offer()["url"])
    for forged in (url.replace("/abc?", "/abd?"), url.split("?")[0]):
        assert httpx.put(forged, content=b"tar").status_code == 401
    assert not offer()["present"]
    assert httpx.put(url, content=b"tar").status_code == 200
    assert offer()["present"]
