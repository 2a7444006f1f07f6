// Behaves as src/client/environmentApi.ts and common/configSettings.ts do in microsoft/vscode-python 2026.5.
// The setting `standIn.start` is the tests' own: it holds up the start until a button is pressed, or fails it.
const { existsSync } = require("node:fs");
const { delimiter, isAbsolute, resolve } = require("node:path");
const vscode = require("vscode");

const selected = new Map();
const changed = new vscode.EventEmitter();

/** Each folder has its own choice. What lies in no folder gets that of the first. */
function folderOf(resource) {
  const uri = resource?.uri ?? resource;
  return (uri && vscode.workspace.getWorkspaceFolder(uri)) ?? vscode.workspace.workspaceFolders?.[0];
}

function getActiveEnvironmentPath(resource) {
  const folder = folderOf(resource);
  const path =
    selected.get(folder?.uri.fsPath) ??
    vscode.workspace.getConfiguration("python", folder).get("defaultInterpreterPath");
  return { id: path === "python" ? "DEFAULT_PYTHON" : path, path };
}

/** A bare name is looked up on PATH, and what does not exist resolves to nothing. */
async function resolveEnvironment({ path: name }) {
  const places = isAbsolute(name) ? [name] : process.env.PATH.split(delimiter).map((bin) => resolve(bin, name));
  const path = places.find(existsSync);
  return path && { id: path, path, executable: { uri: vscode.Uri.file(path) } };
}

async function selectInterpreter() {
  const folder = folderOf(vscode.window.activeTextEditor?.document.uri);
  const path = await vscode.window.showInputBox({ prompt: "Interpreter path", ignoreFocusOut: true });
  selected.set(folder?.uri.fsPath, path);
  changed.fire({ id: path, path, resource: folder });
}

exports.activate = async () => {
  const start = vscode.workspace.getConfiguration("standIn").get("start");
  if (start === "failing") {
    throw new Error("the stand-in failed to start");
  }
  if (start === "held") {
    await vscode.window.showErrorMessage("The stand-in is starting.", "Finish");
  }
  vscode.commands.registerCommand("python.setInterpreter", selectInterpreter);
  return {
    ready: Promise.resolve(),
    environments: {
      getActiveEnvironmentPath,
      resolveEnvironment,
      onDidChangeActiveEnvironmentPath: changed.event,
    },
  };
};
