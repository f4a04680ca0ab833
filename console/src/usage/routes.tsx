export { UsagePage as default } from "./UsagePage";
