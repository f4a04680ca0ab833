/** How many steps a timeline keeps when the console turns it on. */
export const DEFAULT_STEPS = 100;
