// Starts the bundled server, and keeps it on the right Python.

import * as vscode from "vscode";
import {
  CloseAction,
  DidChangeConfigurationNotification,
  ErrorAction,
  LanguageClient,
  type LanguageClientOptions,
  State,
} from "vscode-languageclient/node";
import { type Interpreters, ISOLATED, NO_PYTHON } from "./interpreters";
import { FLOW_CHANGED, OPEN_PROBE_SETTING, STATUS } from "./protocol";
import { linkToPreview } from "./rulePages";
import { openProbeSetting, settingsFor } from "./settings";
import { OPEN_SETTING, type ServerState, type StatusItem } from "./status";

const STATES: Record<State, ServerState> = {
  [State.Starting]: "starting",
  [State.Running]: "running",
  [State.Stopped]: "stopped",
  [State.StartFailed]: "stopped",
};

/** A server that dies this often within this time is left stopped. */
const MAX_CRASHES = 5;
const CRASH_MINUTES = 3;

export class Server {
  private client: LanguageClient | undefined;
  private python: string | undefined;
  private complaint: string | undefined;
  private crashTimes: number[] = [];
  private lastChange: Promise<void> = Promise.resolve();
  private readonly flowChanged = new vscode.EventEmitter<LanguageClient>();
  readonly onDidChangeFlow = this.flowChanged.event;

  constructor(
    private readonly bundle: string,
    private readonly interpreters: Interpreters,
    private readonly status: StatusItem,
    private readonly log: vscode.LogOutputChannel,
  ) {}

  restart(): Promise<void> {
    return this.inTurn(async () => {
      await this.stopClient();
      this.status.server("starting");
      this.complaint = undefined;
      this.crashTimes = [];
      await this.startClient(await this.findPython());
    });
  }

  followInterpreter(): Promise<void> {
    return this.inTurn(async () => {
      const python = await this.findPython();
      if (python === this.python && this.client?.isRunning()) {
        await this.client.sendNotification(DidChangeConfigurationNotification.type, { settings: null });
      } else {
        await this.stopClient();
        await this.startClient(python);
      }
    });
  }

  stop(): Promise<void> {
    return this.inTurn(() => this.stopClient());
  }

  /** The client once it runs. If it cannot, the user has been told why. */
  async running(): Promise<LanguageClient | undefined> {
    await this.lastChange;
    if (!this.client?.isRunning()) {
      await this.restart();
    }
    return this.client?.isRunning() ? this.client : undefined;
  }

  /** Queues each start and stop, or two quick restarts would leave two servers. */
  private inTurn(change: () => Promise<void>): Promise<void> {
    this.lastChange = this.lastChange.then(change).catch((error) => this.log.error(String(error)));
    return this.lastChange;
  }

  private recover(crashed: LanguageClient): Promise<void> {
    return this.inTurn(async () => {
      if (crashed !== this.client) {
        return;
      }
      await this.stopClient();
      const now = Date.now();
      this.crashTimes = [...this.crashTimes.filter((time) => now - time < CRASH_MINUTES * 60_000), now];
      if (this.crashTimes.length < MAX_CRASHES) {
        void this.offerLog("gradsight's server stopped unexpectedly, and is being started again.");
        await this.startClient(this.python);
      } else {
        void this.offerLog(
          `gradsight's server stopped ${MAX_CRASHES} times in ${CRASH_MINUTES} minutes, so nothing is ` +
            "checked now. To start it again, click gradsight in the status bar.",
        );
      }
    });
  }

  private async offerLog(message: string): Promise<void> {
    if (await vscode.window.showWarningMessage(message, "Show the Log")) {
      this.log.show();
    }
  }

  private async findPython(): Promise<string | undefined> {
    const { python, brokenSetting } = await this.interpreters.forServer();
    const complaint = [
      python ? "" : NO_PYTHON,
      brokenSetting ? `gradsight.interpreter is "${brokenSetting}", which does not run as Python 3.` : "",
    ]
      .join(" ")
      .trim();
    if (complaint && complaint !== this.complaint) {
      void offerSetting(
        complaint,
        python ? vscode.window.showWarningMessage : vscode.window.showErrorMessage,
      );
    }
    this.complaint = complaint;
    return python;
  }

  private async startClient(python: string | undefined): Promise<void> {
    this.python = python;
    if (!python) {
      this.status.server("no Python");
      return;
    }
    this.log.info(`Starting the server on ${python}`);
    const launch = {
      command: python,
      args: [...ISOLATED, this.bundle, "server"],
      options: { cwd: this.bundle },
    };
    const client = new LanguageClient("gradsight", launch, this.clientOptions());
    this.client = client;
    client.onDidChangeState(({ oldState, newState }) => {
      if (client === this.client) {
        this.status.server(STATES[newState], python);
        if (oldState === State.Running) {
          void this.recover(client);
        }
      }
    });
    client.onNotification(STATUS, (status) => this.status.probe(status));
    client.onNotification(FLOW_CHANGED, () => this.flowChanged.fire(client));
    client.onNotification(OPEN_PROBE_SETTING, ({ setting }) => openProbeSetting(setting));
    await client.start();
  }

  private async stopClient(): Promise<void> {
    const client = this.client;
    this.client = undefined;
    await client?.dispose().catch((error) => this.log.warn(String(error)));
  }

  private clientOptions(): LanguageClientOptions {
    const trusted = vscode.workspace.isTrusted;
    return {
      documentSelector: [
        ...["file", "untitled", "vscode-notebook-cell"].map((scheme) => ({ scheme, language: "python" })),
        // Findings follow a config as it is typed, and a fix edits the text that the editor shows.
        { scheme: "file", pattern: "**/*.{yaml,yml,json,toml}" },
      ],
      // The library's own restart would bypass `inTurn`, and a client that is starting cannot be stopped.
      errorHandler: {
        error: () => ({ action: ErrorAction.Continue, handled: true }),
        closed: () => ({ action: CloseAction.DoNotRestart, handled: true, message: "The server has ended." }),
      },
      outputChannel: this.log,
      initializationOptions: () => ({
        settings: settingsFor(undefined),
        trusted,
        showsFlow: true,
        opensSettings: true,
      }),
      middleware: {
        handleDiagnostics: (uri, diagnostics, next) => {
          diagnostics.forEach(linkToPreview);
          next(uri, diagnostics);
        },
        workspace: {
          configuration: ({ items }) =>
            Promise.all(
              items.map(({ section, scopeUri }) =>
                section === "gradsight"
                  ? this.settings(scopeUri ? vscode.Uri.parse(scopeUri) : undefined)
                  : null,
              ),
            ),
        },
      },
    };
  }

  private async settings(scope: vscode.Uri | undefined): Promise<object> {
    const interpreter = await this.interpreters.chosen(scope);
    return { ...settingsFor(scope), interpreter };
  }
}

async function offerSetting(
  message: string,
  show: (message: string, button: string) => Thenable<string | undefined>,
): Promise<void> {
  if (await show(message, "Open the Setting")) {
    await vscode.commands.executeCommand(OPEN_SETTING.command, ...OPEN_SETTING.arguments);
  }
}
