// The palette's ways to start the probe. The server shows the progress and the outcome itself.

import * as vscode from "vscode";
import type { LanguageClient } from "vscode-languageclient/node";
import { PROBE, SUGGEST_CALL } from "./protocol";

/** With `ask`, the server asks which script to run, whatever was chosen before. */
export async function probeFile(client: LanguageClient, ask = false): Promise<void> {
  const editor = pythonEditor();
  if (editor) {
    await vscode.commands.executeCommand(PROBE, {
      uri: client.code2ProtocolConverter.asUri(editor.document.uri),
      ask,
    });
  }
}

export async function probeCall(client: LanguageClient): Promise<void> {
  const editor = pythonEditor();
  if (!editor) {
    return;
  }
  if (!vscode.workspace.isTrusted) {
    // The server will refuse, so let it say so before the user types a call.
    return probeFile(client);
  }
  const uri = client.code2ProtocolConverter.asUri(editor.document.uri);
  const position = client.code2ProtocolConverter.asPosition(editor.selection.active);
  const suggestion = await vscode.commands.executeCommand<string | null>(SUGGEST_CALL, { uri, position });
  const call = await vscode.window.showInputBox({
    title: "Probe a call",
    prompt: "An expression in this file's names. The probe runs it, and adds the backward itself.",
    placeHolder: "Block(4)(torch.randn(2, 4, 8, 8))",
    value: suggestion ?? "",
    ignoreFocusOut: true,
  });
  if (call?.trim()) {
    await vscode.commands.executeCommand(PROBE, { uri, call });
  }
}

function pythonEditor(): vscode.TextEditor | undefined {
  const editor = vscode.window.activeTextEditor;
  if (editor?.document.languageId === "python") {
    return editor;
  }
  void vscode.window.showInformationMessage("Open a Python file to probe it.");
  return undefined;
}
