"""Using E2B's SDK and Coppice's on one sandbox, from docs/recipes.md."""

import coppice
import e2b

with e2b.Sandbox.create(memory_mb=256) as sandbox:
    box = coppice.Sandbox.get(sandbox.sandbox_id)
    box.update(timeline=20)

    # Your code, unchanged.
    sandbox.files.write("report.txt", "A week of work")
    sandbox.commands.run("rm report.txt")

    # What E2B's SDK has no call for.
    box.undo()
    print(box.files.read_text("/home/user/report.txt"))
