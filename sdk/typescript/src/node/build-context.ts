import { mkdtemp, readFile, rm, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { ConfigError } from "../errors.ts";
import type { BuildContext } from "../platform.ts";
import { parseDockerignore } from "./dockerignore.ts";
import { streamFile } from "./local-files.ts";
import { packTar } from "./tar-pack.ts";

const DOCKERFILES = ["Dockerfile", "Containerfile", "dockerfile"];

/** The tar goes to a temporary file, so that what is uploaded is exactly what its name is a digest of. */
export async function packBuildContext(
  directory: string,
  given: string | undefined,
): Promise<BuildContext> {
  const found = given === undefined ? await readFirst(directory, DOCKERFILES) : undefined;
  const dockerfile = given ?? found?.text;
  if (dockerfile === undefined) throw new ConfigError(`${directory} has no Dockerfile`);
  const besideDockerfile = found ? [`${found.name}.dockerignore`] : [];
  const ignored = await readFirst(directory, [...besideDockerfile, ".dockerignore"]);

  const scratch = await mkdtemp(join(tmpdir(), "coppice-"));
  const tar = join(scratch, "context.tar");
  const remove = () => rm(scratch, { recursive: true, force: true });
  try {
    await writeFile(tar, packTar(directory, parseDockerignore(ignored?.text ?? "")));
    const digest = (await import("node:crypto")).createHash("sha256");
    for await (const chunk of streamFile(tar)) digest.update(chunk);
    return {
      dockerfile,
      name: `sha256:${digest.digest("hex")}`,
      open: () => streamFile(tar),
      remove,
    };
  } catch (error) {
    await remove();
    throw error;
  }
}

async function readFirst(directory: string, names: string[]) {
  for (const name of names) {
    try {
      return { name, text: await readFile(join(directory, name), "utf8") };
    } catch (error) {
      if ((error as NodeJS.ErrnoException).code !== "ENOENT") throw error;
    }
  }
  return undefined;
}
