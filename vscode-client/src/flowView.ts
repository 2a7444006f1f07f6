// The picture of a file's flows, beside the code. The server draws it, and media/ shows it.

import { randomUUID } from "node:crypto";
import { readFileSync } from "node:fs";
import * as vscode from "vscode";
import type { LanguageClient } from "vscode-languageclient/node";
import { FLOW, type FlowPicture, type FlowTarget } from "./protocol";

interface Subject {
  client: LanguageClient;
  target: FlowTarget;
  column: vscode.ViewColumn; // the editor column that shows the code
}

export class FlowView implements vscode.Disposable {
  private panel: vscode.WebviewPanel | undefined;
  private subject: Subject | undefined;
  private picture: FlowPicture | null = null;
  private lastRequest = 0;

  constructor(
    private readonly media: vscode.Uri,
    private readonly log: vscode.LogOutputChannel,
  ) {}

  async show(client: LanguageClient, given?: FlowTarget): Promise<void> {
    const target = given ?? atCursor(client);
    if (!target) {
      void vscode.window.showInformationMessage("Open a Python file to show its flow.");
      return;
    }
    const { path } = vscode.Uri.parse(target.uri);
    const column = vscode.window.tabGroups.activeTabGroup.viewColumn;
    this.subject = { client, target: { ...target }, column };
    const title = `Flow: ${path.slice(path.lastIndexOf("/") + 1)}`;
    // The palette command moves the focus to the picture. A click on a lens leaves it in the code.
    const preserveFocus = given !== undefined;
    if (this.panel) {
      this.panel.title = title;
      const isOverTheCode = this.panel.viewColumn === column;
      this.panel.reveal(isOverTheCode ? vscode.ViewColumn.Beside : this.panel.viewColumn, preserveFocus);
      await this.refresh();
    } else {
      this.panel = this.createPanel(title, preserveFocus);
    }
  }

  /** Redraws after the code, the probe's result or the server itself has changed. */
  async follow(client: LanguageClient): Promise<void> {
    if (this.subject) {
      this.subject.client = client;
      await this.refresh();
    }
  }

  dispose(): void {
    this.panel?.dispose();
  }

  private createPanel(title: string, preserveFocus: boolean): vscode.WebviewPanel {
    const panel = vscode.window.createWebviewPanel(
      "gradsight.flow",
      title,
      { viewColumn: vscode.ViewColumn.Beside, preserveFocus },
      { enableScripts: true, enableForms: false, enableFindWidget: true, localResourceRoots: [] },
    );
    // VS Code reloads the page each time it becomes visible, and it then sends a message with no place.
    panel.webview.onDidReceiveMessage(({ place }: { place?: number }) =>
      place === undefined ? this.refresh() : this.goTo(place),
    );
    panel.onDidDispose(() => {
      this.panel = this.subject = undefined;
    });
    panel.webview.html = this.page();
    return panel;
  }

  private async refresh(): Promise<void> {
    if (!this.panel?.visible || !this.subject) {
      return;
    }
    const { client, target } = this.subject;
    const request = ++this.lastRequest;
    let picture: FlowPicture | null = null;
    try {
      // A click may have put another file in its tab, and the server answers only for open ones.
      await vscode.workspace.openTextDocument(vscode.Uri.parse(target.uri));
      picture = await client.sendRequest("workspace/executeCommand", {
        command: FLOW,
        arguments: [{ ...target, format: "svg" }],
      });
    } catch (error) {
      this.log.warn(`No flow for ${target.uri}: ${error}`);
    }
    if (request === this.lastRequest) {
      this.picture = picture;
      if (picture) {
        delete target.position; // later pictures stay where the reader has scrolled to
      }
      await this.panel?.webview.postMessage({ svg: picture?.text, focus: picture?.focus });
    }
  }

  private async goTo(index: number): Promise<void> {
    const place = this.picture?.places[index];
    if (place && this.subject) {
      const { client, column } = this.subject;
      const { uri, range } = client.protocol2CodeConverter.asLocation(place);
      const selection = new vscode.Range(range.start, range.start);
      await vscode.commands.executeCommand("vscode.open", uri, { viewColumn: column, selection });
    }
  }

  /** Scripts and styles are inline, so that the content security policy can forbid every load. */
  private page(): string {
    const nonce = randomUUID();
    const read = (name: string) => readFileSync(vscode.Uri.joinPath(this.media, name).fsPath, "utf8");
    const policy = `default-src 'none'; base-uri 'none'; form-action 'none'; style-src 'nonce-${nonce}'; script-src 'nonce-${nonce}'`;
    return `<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="${policy}">
<style nonce="${nonce}">${read("flow.css")}</style>
</head>
<body><main><p>Analysing...</p></main><script type="module" nonce="${nonce}">${read("flow.js")}</script></body>
</html>`;
  }
}

function atCursor(client: LanguageClient): FlowTarget | undefined {
  const editor = vscode.window.activeTextEditor;
  if (editor?.document.languageId !== "python") {
    return undefined;
  }
  const convert = client.code2ProtocolConverter;
  return { uri: convert.asUri(editor.document.uri), position: convert.asPosition(editor.selection.active) };
}
