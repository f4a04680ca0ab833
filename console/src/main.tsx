import "./styles/base.css";
import { StrictMode } from "react";
import { createRoot } from "react-dom/client";
import { startSession } from "./api";
import { App } from "./app/App";
import { followTheme } from "./ui";

followTheme();
startSession();

createRoot(document.getElementById("root") as HTMLElement).render(
  <StrictMode>
    <App />
  </StrictMode>,
);
