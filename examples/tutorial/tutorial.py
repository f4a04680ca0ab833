"""The program of docs/tutorial.md."""

import os
from urllib.parse import urlsplit

from coppice import Client, CommandResult, Sandbox

repo = os.environ["REPO_URL"]
index = os.environ.get("PACKAGE_INDEX", "https://pypi.org/simple")
git_host, index_host = urlsplit(repo).netloc, urlsplit(index).netloc

client = Client()
client.secrets.set("TUTORIAL_TOKEN", value=os.environ["GIT_TOKEN"], hosts=[git_host])
password = "${secret.TUTORIAL_TOKEN}"
box = Sandbox.create(
    memory_mib=256,
    ttl_s=3600,
    timeline=20,
    network={
        "allow": [git_host, index_host, "files.pythonhosted.org"],
        "credentials": [
            {"host": git_host, "basic": {"username": "git", "password": password}}
        ],
    },
)
box.run(["git", "clone", repo, "/work"], check=True)
print(*(entry.name for entry in box.files.list("/work")))

install = ["pip", "install", "--index-url", index, "-r", "requirements.txt"]
box.run(install, cwd="/work", check=True)


def test(sandbox: Sandbox) -> CommandResult:
    return sandbox.run("python3 -m unittest 2>&1", cwd="/work")


print(test(box).stdout)

server = box.start("python3 server.py", cwd="/work")
with server.events() as output:
    next(output)  # It prints a line once it listens.
print("Open", box.port_url(8000).url)
print(box.request(8000, "/").text)

fixes = [
    "max(stable, key=float)",
    "max(stable, key=lambda v: [int(n) for n in v.split('.')])",
    "max(stable, key=Version)",
]


def try_fix(branch: Sandbox, fix: str) -> CommandResult:
    source = branch.files.read_text("/work/releases.py")
    branch.files.write("/work/releases.py", source.replace("max(stable)", fix))
    return test(branch)


with box.branch(len(fixes)) as branches:
    results = branches.map(try_fix, fixes)
    for fix, result in zip(fixes, results):
        print(fix, "->", result.stdout.splitlines()[-1])
    winner = next(branch for branch, result in zip(branches, results) if result.ok)
    winner.keep()

print(winner.request(8000, "/").text)
for entry in winner.diff(box.id, path="/work", exclude=["__pycache__"]):
    print(entry.change, entry.path)
print(winner.patch(box.id, path="/work", exclude=["__pycache__"]).decode())

winner.run("rm -r /work", check=True)
winner.undo()
print("After the undo:", winner.request(8000, "/").text)

box.delete()
winner.delete()
client.secrets.delete("TUTORIAL_TOKEN")
