// What the server adds to LSP. docs/editors.md describes it.

import { NotificationType } from "vscode-languageclient/node";

export const PROBE = "gradsight.probe";
export const CANCEL_PROBE = "gradsight.cancelProbe";
export const EXPLAIN = "gradsight.explain";
export const SUGGEST_CALL = "gradsight.suggestCall";

export interface RulePage {
  rule: string;
  summary: string;
  uri: string;
}

export interface ProbeStatus {
  probe: "idle" | "running" | "passed" | "failed" | "inconclusive";
  message: string;
}

export const STATUS = new NotificationType<ProbeStatus>("gradsight/status");
