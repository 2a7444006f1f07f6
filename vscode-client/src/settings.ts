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

/** In a remote window, machine-scoped settings are listed only under the remote settings. */
export const OPEN_MACHINE_SETTINGS = `workbench.action.${vscode.env.remoteName ? "openRemoteSettings" : "openSettings"}`;

/** A probe's settings are specific to a project, so open the workspace's settings if there is one. */
export async function openProbeSetting(name: string): Promise<void> {
  const command = vscode.workspace.workspaceFolders
    ? "workbench.action.openWorkspaceSettings"
    : OPEN_MACHINE_SETTINGS;
  await vscode.commands.executeCommand(command, { query: `@id:gradsight.${name}` });
}
