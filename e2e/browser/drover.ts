// The real product, on loopback and in a temporary folder.

import { execFile } from "node:child_process";
import { existsSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { promisify } from "node:util";

import { expect } from "@playwright/test";

import { binaries, freePort, Program } from "./processes.js";

export interface List<T> {
  items: T[];
}

export interface Job {
  id: string;
  state: string;
}

export class Drover {
  url = "";
  /** The one-time sign-in link. */
  link = "";
  /** The admin's API token. */
  token = "";
  /** Whether the test has killed the scheduler, so that broken connections are expected. */
  wasInterrupted = false;
  readonly folder = mkdtempSync(join(tmpdir(), "drover-browser-"));
  private readonly programs: Program[] = [];
  private server?: { program: Program; flags: string[] };

  /** A scheduler with the hosts db-1, db-2, web-1, web-2 and web-3. */
  async startDemo(): Promise<void> {
    await this.start(await freePort(), ["demo", "--hosts", "5"]);
  }

  async startServer(port: number, flags: string[]): Promise<void> {
    await this.start(port, ["server", "--thrift-listen", `127.0.0.1:${await freePort()}`, ...flags]);
  }

  private async start(port: number, flags: string[]): Promise<void> {
    const data = join(this.folder, "server");
    const server = this.launch([...flags, "--listen", `127.0.0.1:${port}`, "--data", data]);
    this.url = `http://127.0.0.1:${port}`;
    this.link = await server.printed(/http:\S+\/sign-in#\S+(?=\n)/);
    this.token = readFileSync(join(data, "admin.token"), "utf8").trim();
  }

  private launch(flags: string[]): Program {
    this.server = { program: this.spawn("drover", flags), flags };
    return this.server.program;
  }

  /** Kills the scheduler, and returns what starts it again. A demo's agents would die with it, so use `startServer`. */
  async interrupt(): Promise<() => void> {
    if (!this.server) throw new Error("No scheduler was started.");
    const { program, flags } = this.server;
    this.wasInterrupted = true;
    await program.kill();
    return () => void this.launch(flags);
  }

  private spawn(name: string, flags: string[], settings?: Record<string, string>): Program {
    const program = new Program(name, flags, settings);
    this.programs.push(program);
    return program;
  }

  async enrol(name: string, labels: Record<string, string> = {}, flags: string[] = []): Promise<Program> {
    const { token } = await this.api<{ token: string }>("POST", "/join-tokens", { labels });
    return this.startAgent(name, ["--join", token, ...flags]);
  }

  startAgent(name: string, flags: string[]): Program {
    const data = mkdtempSync(join(this.folder, "agent-"));
    return this.spawn("drover-agent", [...flags, "--name", name, "--data", data, "--reboot-command", "false"]);
  }

  /** A line as the admin would paste it into a shell. An agent that it starts enrols as `host`. */
  shell(line: string, host = "pasted"): Program {
    return this.spawn("/bin/sh", ["-c", line], {
      DROVER_URL: this.url,
      DROVER_TOKEN: this.token,
      DROVER_NAME: host,
      DROVER_DATA: join(this.folder, host),
      DROVER_REBOOT_COMMAND: "false",
    });
  }

  /** Signs a build with the CLI, as an operator does. */
  async publishAgent(version: string, build: string): Promise<void> {
    const [key, env] = [join(this.folder, "release.key"), { DROVER_URL: this.url, DROVER_TOKEN: this.token }];
    const release = (...words: string[]) => promisify(execFile)(join(binaries(), "drover"), ["release", ...words], { env });
    if (!existsSync(key)) await release("keygen", key);
    await release("publish", build, "--component=agent", `--version=${version}`, `--key=${key}`);
  }

  async online(host: string): Promise<void> {
    const names = async () => (await this.api<List<{ name: string }>>("GET", "/hosts?target=is:online")).items;
    await expect.poll(names).toContainEqual(expect.objectContaining({ name: host }));
  }

  /** Calls REST as the admin, and throws on a refusal. */
  async api<T>(method: string, path: string, body?: object): Promise<T> {
    const response = await fetch(`${this.url}/api/v1${path}`, {
      method,
      headers: { authorization: `Bearer ${this.token}`, "content-type": "application/json" },
      body: JSON.stringify(body),
    });
    if (!response.ok) throw new Error(`${method} ${path}: ${response.status} ${await response.text()}`);
    return (await response.json()) as T;
  }

  startJob(target: string, command: string): Promise<Job> {
    return this.api("POST", "/jobs", { target, module: "shell", params: { command } });
  }

  async finishJob(target: string, command: string): Promise<Job> {
    return this.api("GET", `/jobs/${(await this.startJob(target, command)).id}?wait=60`);
  }

  /** A command that goes on until the test opens the gate. */
  gate(name = "gate"): { command: string; open: () => void } {
    const file = join(this.folder, name);
    return { command: `until [ -e '${file}' ]; do sleep 0.1; done`, open: () => writeFileSync(file, "") };
  }

  get log(): string {
    return this.programs.map((program) => program.log).join("\n");
  }

  async stop(): Promise<void> {
    await Promise.all(this.programs.map((program) => program.kill()));
    rmSync(this.folder, { recursive: true, force: true, maxRetries: 5 });
  }
}
