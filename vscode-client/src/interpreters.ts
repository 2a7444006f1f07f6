// Finds a Python that can run the server.

import { execFile } from "node:child_process";
import { homedir } from "node:os";
import * as path from "node:path";
import { promisify } from "node:util";
import * as vscode from "vscode";
import type { PythonExtensionChoice } from "./pythonExtension";

/** Keeps PYTHONPATH, the working folder and all site-packages away from the bundle, without touching the
 * environment variables that the probed program inherits. */
export const ISOLATED = ["-I", "-S"];

const OLDEST_MINOR = 10;
const WINDOWS = process.platform === "win32";
const ON_PATH = WINDOWS
  ? ["python", "py", "python3"]
  : ["python3", "python", ...[15, 14, 13, 12, 11, 10].map((minor) => `python3.${minor}`)];
const DESCRIBE =
  "import json, sys; print(json.dumps([sys.version_info[0], sys.version_info[1], sys.executable]))";

export const NO_PYTHON = `gradsight needs Python 3.${OLDEST_MINOR} or newer, and found none.`;

export interface Search {
  python: string | undefined;
  /** The value of `gradsight.interpreter`, if it could not be run at all. */
  brokenSetting: string | undefined;
}

export class Interpreters {
  /** `neutralFolder` lies outside the workspace: what a bare name runs can depend on the working folder. */
  constructor(
    private readonly pythonExtension: PythonExtensionChoice,
    private readonly neutralFolder: string,
    private readonly log: vscode.LogOutputChannel,
  ) {}

  /** The user's choice for a folder, or "" if there is none. */
  async chosen(scope: vscode.Uri | undefined): Promise<string> {
    return setting(scope) || (await this.pythonExtension.interpreter(scope)) || "";
  }

  /** The project's own Python comes first, since the server parses only the syntax that its Python knows. */
  async forServer(): Promise<Search> {
    const folder = vscode.workspace.workspaceFolders?.[0]?.uri;
    const trustedFolder = vscode.workspace.isTrusted ? folder?.fsPath : undefined;
    const configured = expand(setting(folder), trustedFolder);
    const candidates = new Set([
      configured,
      await this.pythonExtension.interpreter(folder),
      ...environments(trustedFolder),
      ...ON_PATH,
    ]);
    let brokenSetting: string | undefined;
    for (const candidate of candidates) {
      const found = candidate && (await this.describe(candidate));
      if (found && found.major === 3 && found.minor >= OLDEST_MINOR) {
        return { python: found.executable, brokenSetting };
      }
      if (found) {
        this.log.info(`${candidate} is Python ${found.major}.${found.minor}, too old to run the server.`);
      } else if (candidate && candidate === configured) {
        brokenSetting = setting(folder);
      }
    }
    return { python: undefined, brokenSetting };
  }

  private async describe(command: string) {
    try {
      const { stdout } = await promisify(execFile)(command, [...ISOLATED, "-c", DESCRIBE], {
        cwd: this.neutralFolder,
        timeout: 30_000,
        windowsHide: true,
      });
      // A wrapper script may print something first.
      const answer = stdout.trim().split("\n").at(-1) ?? "";
      const [major, minor, executable]: [number, number, string] = JSON.parse(answer);
      return { major, minor, executable };
    } catch (error) {
      if ((error as NodeJS.ErrnoException).code !== "ENOENT") {
        this.log.info(`${command} did not answer as Python 3 does: ${error}`);
      }
      return undefined;
    }
  }
}

function setting(scope: vscode.Uri | undefined): string {
  const settings = vscode.workspace.getConfiguration("gradsight", scope);
  // `restrictedConfigurations` hides only the dotted key, not `"gradsight": {"interpreter": ...}`.
  const value = vscode.workspace.isTrusted
    ? settings.get("interpreter")
    : settings.inspect("interpreter")?.globalValue;
  return typeof value === "string" ? value : "";
}

/** Expands the setting as the server does. A relative path resolves only in a trusted folder. */
function expand(value: string, folder: string | undefined): string | undefined {
  const command = value.replace(/^~(?=[/\\])/, homedir).replace(/^\$\{workspaceFolder\}/, ".");
  if (path.isAbsolute(command) || path.basename(command) === command) {
    return command;
  }
  return folder && path.resolve(folder, command);
}

function environments(folder: string | undefined): string[] {
  const inside = WINDOWS ? ["Scripts/python.exe", "python.exe"] : ["bin/python"];
  return [process.env.VIRTUAL_ENV, process.env.CONDA_PREFIX, folder && path.join(folder, ".venv")].flatMap(
    (prefix) => (prefix ? inside.map((executable) => path.join(prefix, executable)) : []),
  );
}
