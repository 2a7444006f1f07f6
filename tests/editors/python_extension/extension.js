const vscode = require("vscode");

exports.activate = () => {
  const changed = new vscode.EventEmitter();
  let path = "python";
  vscode.commands.registerCommand("python.setInterpreter", async () => {
    path = await vscode.window.showInputBox({ prompt: "Interpreter path", ignoreFocusOut: true });
    changed.fire({ id: path, path });
  });
  return {
    environments: {
      getActiveEnvironmentPath: () => ({ id: path, path }),
      resolveEnvironment: async (active) => ({ executable: { uri: vscode.Uri.file(active.path) } }),
      onDidChangeActiveEnvironmentPath: changed.event,
    },
  };
};
