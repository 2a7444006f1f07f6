// The interpreter chosen in Microsoft's Python extension, which need not be installed.

import { stat } from "node:fs/promises";
import { setTimeout as sleep } from "node:timers/promises";
import type { PythonExtension } from "@vscode/python-extension";
import * as vscode from "vscode";

const PATIENCE_MS = 5000;

export class PythonExtensionChoice implements vscode.Disposable {
  private readonly changed = new vscode.EventEmitter<void>();
  private readonly subscriptions: vscode.Disposable[] = [this.changed];
  private environments: PythonExtension["environments"] | undefined;
  private ready: Promise<void> | undefined;
  readonly onDidChange = this.changed.event;

  constructor(private readonly log: vscode.LogOutputChannel) {
    this.subscriptions.push(vscode.extensions.onDidChange(() => this.connect()));
  }

  async interpreter(scope: vscode.Uri | undefined): Promise<string | undefined> {
    await this.connect();
    const active = this.environments?.getActiveEnvironmentPath(scope);
    // A bare "python" is what it answers while nothing is chosen.
    if (!active || active.path === "python") {
      return undefined;
    }
    // It may be an environment's folder. Resolving one can take seconds, so a file is taken as it is.
    if ((await stat(active.path).catch(() => undefined))?.isFile()) {
      return active.path;
    }
    const environment = await Promise.race([
      this.environments?.resolveEnvironment(active).catch(() => undefined),
      sleep(PATIENCE_MS),
    ]);
    return environment?.executable.uri?.fsPath ?? active.path;
  }

  /** Waits only briefly for that extension. If it starts later, its interpreter arrives as a change event. */
  private connect(): Promise<void> | undefined {
    const extension = vscode.extensions.getExtension<PythonExtension>("ms-python.python");
    if (extension && vscode.workspace.isTrusted) {
      this.ready ??= Promise.race([this.follow(extension), sleep(PATIENCE_MS)]);
    }
    return this.ready;
  }

  private async follow(extension: vscode.Extension<PythonExtension>): Promise<void> {
    try {
      const { environments } = await extension.activate();
      this.subscriptions.push(environments.onDidChangeActiveEnvironmentPath(() => this.changed.fire()));
      this.environments = environments;
      this.changed.fire();
    } catch (error) {
      this.log.warn(`The Python extension's interpreter is not available: ${error}`);
    }
  }

  dispose(): void {
    vscode.Disposable.from(...this.subscriptions).dispose();
  }
}
