"""Templates from an image, and from one another. `topics/e2b_templates.rs` pushes the image."""

import pytest
from conftest import MEMORY_MB, Create
from e2b import BuildException, Template

IMAGE = "registry.example.test:5000/team/app:1"


def test_an_image_gets_e2bs_user_and_can_be_built_on(create: Create) -> None:
    with pytest.raises(BuildException, match="credentials"):
        Template.build(Template().from_image(IMAGE, "ada", "wrong"), "app")

    app = Template().from_image(IMAGE, "ada", "sesame").run_cmd("whoami > by")
    Template.build(app.set_workdir("/work"), "app", memory_mb=MEMORY_MB)

    def stamp() -> str:
        more = Template().from_template("app").set_user("alice").skip_cache()
        more = more.run_cmd("cat /proc/sys/kernel/random/uuid > ~/stamp")
        Template.build(more, "more", memory_mb=MEMORY_MB)
        facts = "echo $USER $PWD $(ls /home/user) $(cat /home/user/by); cat ~/stamp"
        said, stamp = create(template="more").commands.run(facts).stdout.splitlines()
        assert said == "alice /work by user"
        return stamp

    assert stamp() != stamp()
    assert Template.delete("app") and Template.delete("more")
