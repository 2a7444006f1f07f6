// The status bar item: the server's state and, while it runs, the probe's.

import * as vscode from "vscode";
import { NO_PYTHON } from "./interpreters";
import { CANCEL_PROBE, type ProbeStatus } from "./protocol";
import { OPEN_MACHINE_SETTINGS } from "./settings";

export type ServerState = "starting" | "running" | "stopped" | "no Python";

const SHOW_LOG = { title: "show the log", command: "gradsight.showLog" };
const CANCEL = { title: "cancel", command: CANCEL_PROBE };
const RESTART = { title: "restart it", command: "gradsight.restart" };
export const OPEN_SETTING = {
  title: "choose an interpreter",
  command: OPEN_MACHINE_SETTINGS,
  arguments: [{ query: "gradsight.interpreter" }],
};

type Look = [text: string, click: vscode.Command];

const SERVER_LOOKS: Record<ServerState, Look> = {
  starting: ["$(loading~spin) gradsight: starting", SHOW_LOG],
  running: ["$(eye) gradsight", SHOW_LOG],
  stopped: ["$(error) gradsight: stopped", RESTART],
  "no Python": ["$(error) gradsight: no Python", OPEN_SETTING],
};
const PROBE_LOOKS: Record<Exclude<ProbeStatus["probe"], "idle">, Look> = {
  running: ["$(loading~spin) gradsight: probing", CANCEL],
  passed: ["$(pass) gradsight: probe passed", SHOW_LOG],
  failed: ["$(error) gradsight: probe found a fault", SHOW_LOG],
  inconclusive: ["$(question) gradsight: probe inconclusive", SHOW_LOG],
};

export class StatusItem implements vscode.Disposable {
  private readonly item = vscode.window.createStatusBarItem("status", vscode.StatusBarAlignment.Right, 99);
  private readonly subscription = vscode.Disposable.from(
    vscode.window.onDidChangeVisibleTextEditors(() => this.showIfRelevant()),
    // This event also fires when a document's language changes.
    vscode.workspace.onDidOpenTextDocument(() => this.showIfRelevant()),
  );
  private serverSummary = "";
  private probing = false;

  constructor() {
    this.item.name = "gradsight";
  }

  server(state: ServerState, python?: string): void {
    this.serverSummary = {
      starting: "The server is starting.",
      running: `The server runs on ${python}.`,
      stopped: "The server has stopped.",
      "no Python": NO_PYTHON,
    }[state];
    this.probing = false;
    this.draw(SERVER_LOOKS[state], this.serverSummary);
  }

  probe({ probe, message, script }: ProbeStatus): void {
    this.probing = probe === "running";
    if (probe === "idle") {
      this.draw(SERVER_LOOKS.running, this.serverSummary);
    } else {
      const [text, click] = PROBE_LOOKS[probe];
      // "$(" in a file's name would start an icon.
      this.draw([`${text} (${script.replaceAll("$(", "\\$(")})`, click], message);
    }
  }

  private draw([text, click]: Look, summary: string): void {
    this.item.text = text;
    this.item.command = click;
    this.item.tooltip = `${summary}\nClick to ${click.title}.`;
    this.showIfRelevant();
  }

  private showIfRelevant(): void {
    const editors = vscode.window.visibleTextEditors;
    if (this.probing || editors.some(({ document }) => document.languageId === "python")) {
      this.item.show();
    } else {
      this.item.hide();
    }
  }

  dispose(): void {
    this.subscription.dispose();
    this.item.dispose();
  }
}
