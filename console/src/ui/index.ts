/** The design system: every page is made of these. */

export * from "./Badge";
export * from "./Button";
export * from "./Confirm";
export * from "./Dialog";
export * from "./debounce";
export * from "./Form";
export * from "./Layout";
export * from "./Menu";
export * from "./Page";
export * from "./States";
export * from "./shortcut";
export * from "./Table";
export * from "./Tabs";
export * from "./Text";
export * from "./Toast";
export * from "./theme";
export * from "./url";
