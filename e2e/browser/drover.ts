// The real product, on loopback and in a temporary folder.

import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";

import { freePort, Program } from "./processes.js";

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
  private readonly folder = mkdtempSync(join(tmpdir(), "drover-browser-"));
  private readonly programs: Program[] = [];

  /** A scheduler with the hosts db-1, db-2, web-1, web-2 and web-3. */
  async startDemo(): Promise<void> {
    await this.start(await freePort(), ["demo", "--hosts", "5"]);
  }

  async startServer(port: number, flags: string[]): Promise<void> {
    await this.start(port, ["server", "--thrift-listen", "127.0.0.1:0", ...flags]);
  }

  private async start(port: number, flags: string[]): Promise<void> {
    const data = join(this.folder, "server");
    const server = new Program("drover", [...flags, "--listen", `127.0.0.1:${port}`, "--data", data]);
    this.programs.push(server);
    this.url = `http://127.0.0.1:${port}`;
    this.link = await server.printed(/http:\S+\/sign-in#\S+(?=\n)/);
    this.token = readFileSync(join(data, "admin.token"), "utf8").trim();
  }

  async enrol(name: string): Promise<Program> {
    const { token } = await this.api<{ token: string }>("POST", "/join-tokens", {});
    const agent = new Program("drover-agent", ["--name", name, "--join", token, "--data", join(this.folder, name)]);
    this.programs.push(agent);
    return agent;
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

  /** A command that goes on until the test opens the gate. */
  gate(): { command: string; open: () => void } {
    const file = join(this.folder, "gate");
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
