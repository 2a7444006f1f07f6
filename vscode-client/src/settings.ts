// The settings as the server wants them, and the way to one in the settings editor.

import * as vscode from "vscode";

/** Unset, these leave the choice to pyproject.toml. Their schemas cannot say `null`: with that in its type,
 * the settings editor offers only a link to settings.json. */
const OVER_PYPROJECT = ["select", "ignore", "severity", "exclude", "src"];
const PROBE_OVER_PYPROJECT = ["entry", "args", "batch"];

export function settingsFor(scope: vscode.Uri | undefined): object {
  const all = vscode.workspace.getConfiguration(undefined, scope);
  const isUnset = (key: string) => {
    const { globalValue, workspaceValue, workspaceFolderValue } = all.inspect(key) ?? {};
    return (workspaceFolderValue ?? workspaceValue ?? globalValue) === undefined;
  };
  const section = (name: string, keys: string[]) => ({
    ...all.get<object>(name),
    ...Object.fromEntries(keys.filter((key) => isUnset(`${name}.${key}`)).map((key) => [key, null])),
  });
  return { ...section("gradsight", OVER_PYPROJECT), probe: section("gradsight.probe", PROBE_OVER_PYPROJECT) };
}

/** In a remote window, the user's own settings do not list what belongs to a machine. */
export const OPEN_MACHINE_SETTINGS = `workbench.action.${vscode.env.remoteName ? "openRemoteSettings" : "openSettings"}`;

/** What a probe needs belongs to the project, if one is open. */
export async function openProbeSetting(name: string): Promise<void> {
  const command = vscode.workspace.workspaceFolders
    ? "workbench.action.openWorkspaceSettings"
    : OPEN_MACHINE_SETTINGS;
  await vscode.commands.executeCommand(command, { query: `@id:gradsight.${name}` });
}
