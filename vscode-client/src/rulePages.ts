// Rule pages are Markdown files that the server writes, so they open offline.

import * as vscode from "vscode";
import type { LanguageClient } from "vscode-languageclient/node";
import { EXPLAIN, type RulePage } from "./protocol";

/** Points a diagnostic's link at the rendered page. The server's own link would open raw Markdown. */
export function linkToPreview({ code }: vscode.Diagnostic): void {
  if (typeof code === "object") {
    const query = JSON.stringify([code.value]);
    code.target = vscode.Uri.from({ scheme: "command", path: "gradsight.explainRule", query });
  }
}

export async function explainRule(client: LanguageClient, rule?: string): Promise<void> {
  const page = rule ? (await pages(client, rule))[0] : await pickPage(client);
  if (page) {
    const uri = vscode.Uri.parse(page.uri);
    const canPreview = vscode.extensions.getExtension("vscode.markdown-language-features");
    await vscode.commands.executeCommand(canPreview ? "markdown.showPreviewToSide" : "vscode.open", uri);
  }
}

function pages(client: LanguageClient, query?: string): Promise<RulePage[]> {
  return client.sendRequest("workspace/executeCommand", { command: EXPLAIN, arguments: [{ query }] });
}

async function pickPage(client: LanguageClient): Promise<RulePage | undefined> {
  const all = await pages(client);
  const picker = vscode.window.createQuickPick<vscode.QuickPickItem & { page: RulePage }>();
  const list = (shown: RulePage[], alwaysShow: boolean) => {
    picker.items = shown.map((page) => ({ page, label: page.rule, detail: page.summary, alwaysShow }));
  };
  list(all, false);
  picker.placeholder = "Choose a rule, or paste PyTorch's error message";
  picker.matchOnDetail = true;
  picker.onDidChangeValue(async (typed) => {
    const matches = isError(typed) ? await pages(client, typed) : [];
    if (typed === picker.value) {
      list(matches.length ? matches : all, matches.length > 0);
    }
  });
  picker.show();
  const isAccepted = await new Promise<boolean>((resolve) => {
    picker.onDidAccept(() => resolve(true));
    picker.onDidHide(() => resolve(false));
  });
  const [typed, selected] = [picker.value, picker.selectedItems[0]?.page];
  picker.dispose();
  if (!isAccepted) {
    return undefined;
  }
  const page = selected && !isError(typed) ? selected : await pageFor(client, typed, selected);
  if (!page) {
    void vscode.window.showInformationMessage("gradsight: no rule explains that message.");
  }
  return page;
}

/** Three words or more count as an error message for the server to match. The picker filters by fewer. */
function isError(typed: string): boolean {
  return typed.trim().split(/\s+/).length > 2;
}

/** Enter may be pressed before the list updates, so the selection counts only if it matches the text. */
async function pageFor(client: LanguageClient, typed: string, selected: RulePage | undefined) {
  const matches = await pages(client, typed);
  const isInSummary = selected?.summary.toLowerCase().includes(typed.trim().toLowerCase());
  return isInSummary || matches.some(({ rule }) => rule === selected?.rule) ? selected : matches[0];
}
