// Child processes and ports.

import { type ChildProcess, spawn } from "node:child_process";
import { randomInt } from "node:crypto";
import { once } from "node:events";
import { readdirSync, readFileSync } from "node:fs";
import { createServer } from "node:net";
import { delimiter, resolve } from "node:path";

import { expect } from "@playwright/test";

export function setting(name: string, meaning: string): string {
  const value = process.env[name];
  if (!value) throw new Error(`Set ${name} to ${meaning}, or run \`cargo xtask test\`.`);
  return value;
}

/** From below the range that the kernel gives to outgoing connections, so none of those takes it meanwhile. */
export async function freePort(): Promise<number> {
  for (;;) {
    const port = randomInt(10_000, 32_000);
    const server = createServer().listen(port, "127.0.0.1");
    try {
      await once(server, "listening");
    } catch (error) {
      if ((error as NodeJS.ErrnoException).code === "EADDRINUSE") continue;
      throw error;
    }
    await once(server.close(), "close");
    return port;
  }
}

/** A keeper outlives its agent by design, so children go too. The parent is stopped first, or it would start more. */
function killTree(pid: number): void {
  const unlessGone = (action: () => void) => {
    try {
      action();
    } catch (error) {
      if (!["ESRCH", "ENOENT"].includes((error as NodeJS.ErrnoException).code ?? "")) throw error;
    }
  };
  unlessGone(() => {
    process.kill(pid, "SIGSTOP");
    for (const thread of readdirSync(`/proc/${pid}/task`)) {
      unlessGone(() => {
        const children = readFileSync(`/proc/${pid}/task/${thread}/children`, "utf8");
        children.split(" ").filter(Boolean).map(Number).forEach(killTree);
      });
    }
    process.kill(pid, "SIGKILL");
  });
}

export const binaries = (): string => resolve(setting("DROVER_BIN", "the folder that holds drover and drover-agent"));

/** A program with our binaries first on its PATH, which none of the user's own `DROVER_*` settings reach. */
export class Program {
  log = "";
  private readonly child: ChildProcess;
  private readonly closed: Promise<number | null>;

  constructor(name: string, flags: string[], settings: Record<string, string> = {}) {
    const folder = binaries();
    const inherited = Object.entries(process.env).filter(([key]) => !key.startsWith("DROVER_"));
    const env = { ...Object.fromEntries(inherited), ...settings, PATH: `${folder}${delimiter}${process.env.PATH}` };
    this.child = spawn(resolve(folder, name), flags, { env, stdio: ["ignore", "pipe", "pipe"] });
    this.closed = new Promise((done) => this.child.on("close", done));
    this.child.on("error", (error) => (this.log += error.message));
    for (const stream of [this.child.stdout, this.child.stderr]) {
      stream?.setEncoding("utf8").on("data", (text: string) => (this.log += text));
    }
  }

  private get hasEnded(): boolean {
    return this.child.exitCode !== null || this.child.signalCode !== null;
  }

  async printed(pattern: RegExp): Promise<string> {
    await expect.poll(() => this.hasEnded || pattern.test(this.log), { timeout: 90_000, intervals: [50] }).toBe(true);
    const match = pattern.exec(this.log);
    if (!match) throw new Error(`${this.child.spawnfile} ended early:\n${this.log}`);
    return match[0];
  }

  /** Waits for it to exit with 0, and returns all that it printed. */
  async succeeded(): Promise<string> {
    expect(await this.closed, this.log).toBe(0);
    return this.log;
  }

  async kill(): Promise<void> {
    if (this.hasEnded || this.child.pid === undefined) return;
    const exit = once(this.child, "exit");
    killTree(this.child.pid);
    await exit;
  }
}
