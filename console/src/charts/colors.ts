/** The token of the nth of the colours that tell series apart. They repeat after the sixth. */
export function seriesToken(index: number): string {
  return `--chart-${(index % 6) + 1}`;
}
