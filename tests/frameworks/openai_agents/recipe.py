import asyncio

from agents import Model, RunConfig, Runner
from agents.extensions.sandbox import E2BSandboxClient, E2BSandboxClientOptions
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.capabilities import Shell
from agents.sandbox.entries import File


async def solve(model: Model | str | None = None) -> str:
    agent = SandboxAgent(
        name="Analyst",
        model=model,
        capabilities=[Shell()],
        default_manifest=Manifest(entries={"numbers": File(content=b"19\n23\n")}),
    )
    sandbox = SandboxRunConfig(
        client=E2BSandboxClient(),
        options=E2BSandboxClientOptions(sandbox_type="e2b", on_timeout="kill"),
    )
    task = "Add up the file `numbers`."
    result = await Runner.run(agent, task, run_config=RunConfig(sandbox=sandbox))
    return str(result.final_output)


if __name__ == "__main__":
    print(asyncio.run(solve()))
