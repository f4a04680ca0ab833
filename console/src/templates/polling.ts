/** No event announces a build, so templates are polled: more often while one is being built. */
export function pollInterval(isBuilding: unknown): number {
  return isBuilding ? 2000 : 10_000;
}
