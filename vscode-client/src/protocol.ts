// What the server adds to LSP. docs/editors.md describes it.

import { type Location, NotificationType, type Position } from "vscode-languageclient/node";

export const PROBE = "gradsight.probe";
export const CANCEL_PROBE = "gradsight.cancelProbe";
export const EXPLAIN = "gradsight.explain";
export const SUGGEST_CALL = "gradsight.suggestCall";
export const FLOW = "gradsight.flow";
export const SHOW_FLOW = "gradsight.showFlow";

export interface FlowTarget {
  uri: string;
  position?: Position;
}

export interface FlowPicture {
  text: string;
  places: Location[];
  focus: number | null;
}

export const FLOW_CHANGED = new NotificationType<object>("gradsight/flowChanged");

export interface RulePage {
  rule: string;
  summary: string;
  uri: string;
}

export interface ProbeStatus {
  probe: "idle" | "running" | "passed" | "failed" | "inconclusive";
  message: string;
  script: string;
}

export const STATUS = new NotificationType<ProbeStatus>("gradsight/status");

export const OPEN_PROBE_SETTING = new NotificationType<{ setting: string }>("gradsight/openSetting");
