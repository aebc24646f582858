// A small fleet with a day's work in it, so that every page has something to show.

import { execFileSync } from "node:child_process";
import { mkdirSync, writeFileSync } from "node:fs";
import { dirname, join, resolve } from "node:path";

import { expect } from "@playwright/test";

import type { Drover, Job, List } from "./drover.js";
import { setting } from "./processes.js";

const HOSTS = ["ci-1", "db-1", "db-2", "edge-1", "web-1", "web-2", "web-3", "web-4", "web-5", "web-6"];
const OFFLINE = "edge-1";

/** Stands in for the tools of a real host, and only prints. */
const APPCTL = String.raw`#!/bin/sh
ok() { printf '\033[32mok\033[0m    %s\n' "$1"; }
fail() { printf '\033[1;31mFAIL\033[0m  %s\n' "$1"; exit 1; }
case "$1" in
check)
  ok "config     /etc/shop/shop.toml is valid"
  ok "database   primary answers, replica is in step"
  [ "$DROVER_HOST" != web-4 ] || fail "disk       /var/lib/shop is 97% full"
  ok "disk       /var/lib/shop has room" ;;
build) seq -f 'Compiled unit %g of 120' 120; sleep 0.3; ok "built shop" ;;
smoke)
  ok "GET /health     200"
  [ "$DROVER_HOST $DROVER_PARAM_VERSION" != "web-4 2.4.1" ] || fail "GET /checkout   502 Bad Gateway"
  ok "GET /checkout   200" ;;
renew) echo "The certificate authority did not answer" >&2; exit 2 ;;
reindex) ok "products"; ok "orders"; echo "Indexing customers"; sleep 900 ;;
*) sleep 0.1; ok "$*" ;;
esac
`;

const CRONTAB = "MAILTO=ops\n17 * * * * root appctl vacuum\n30 2 * * 0 root appctl backup --full\n";

const DEPLOY = {
  name: "deploy-shop",
  params: { version: { description: "The release to ship" } },
  steps: [
    { id: "build", target: "ci-1", run: "appctl build" },
    { id: "backup", target: "role=db", run: "appctl backup" },
    { id: "migrate", needs: ["build", "backup"], target: "db-1", run: "appctl migrate" },
    { id: "assets", needs: ["build"], target: "ci-1", run: "appctl upload assets" },
    { id: "ship", needs: ["migrate", "assets"], target: "role=web", run: "appctl ship", batch: "1,100%" },
    { id: "smoke-test", needs: ["ship"], target: "role=web", run: "appctl smoke" },
    { id: "announce", needs: ["smoke-test"], target: "ci-1", run: "appctl announce" },
    { id: "roll-back", needs: ["smoke-test"], when: "failure", target: { step: "ship" }, run: "appctl roll back" },
  ],
};

const MODULE = {
  "module.toml": `name = "latency"
version = "1.2.0"
language = "shell"
description = "Measures how long the shop takes to answer"

[params.path]
default = "/health"
description = "What to ask for"
`,
  "worker.sh": "printf %s $((40 + $$ * 37 % 50))\n",
  "processor.sh": String.raw`. ./drover.sh
drover_read_result
drover_record "{\"latency_ms\": $DROVER_RESULT, \"status\": \"ok\"}"
`,
};

const shell = (target: string, command: string) => ({ target, module: "shell", params: { command } });

function write(path: string, text: string): void {
  mkdirSync(dirname(path), { recursive: true });
  writeFileSync(path, text, { mode: 0o755 });
}

async function addHosts(drover: Drover): Promise<void> {
  const root = join(drover.folder, "root");
  write(join(root, "bin/appctl"), APPCTL);
  write(join(root, "etc/crontab"), CRONTAB);
  await drover.api("PUT", "/host-configs/*", { max_running: 16, variables: { PATH: `${root}/bin:/usr/bin:/bin` } });
  await drover.api("PUT", "/host-configs/role=db", { max_running: 4, log_level: "debug" });
  const agents = await Promise.all(
    HOSTS.map(async (name, at) => {
      const labels = { role: name.split("-")[0], env: "prod", region: at % 2 ? "eu-west" : "us-east" };
      const { token } = await drover.api<{ token: string }>("POST", "/join-tokens", { labels });
      return drover.startAgent(name, ["--join", token, "--crontab-root", root]);
    }),
  );
  const online = async () => (await drover.api<List<unknown>>("GET", "/hosts?target=is:online")).items.length;
  await expect.poll(online).toBe(HOSTS.length);
  await agents[HOSTS.indexOf(OFFLINE)]?.kill();
  await expect.poll(online).toBe(HOSTS.length - 1);
  await drover.api("POST", "/join-tokens", { uses: 20, names: "web-*", labels: { role: "web" } });
}

async function addAccess(drover: Drover): Promise<void> {
  await drover.api("POST", "/users", { name: "deployer", service: true });
  await drover.api("POST", "/users", { name: "on-call", groups: ["ops"] });
  await drover.api("POST", "/users", { name: "auditor", groups: ["compliance"] });
  await drover.api("PUT", "/roles/releaser", { permissions: ["view", "run", "manage_queues"] });
  await drover.api("POST", "/grants", { user: "deployer", role: "releaser", hosts: "role=web", run_as: ["shop"] });
  await drover.api("POST", "/grants", { group: "ops", role: "operator", hosts: "env=prod" });
  await drover.api("POST", "/grants", { group: "compliance", role: "auditor" });
  await drover.api("POST", "/tokens", { user: "deployer", name: "release pipeline" });
  await drover.api("PUT", "/secrets/db-password", { value: "only a sample", hosts: "role=db" });
  await drover.api("PUT", "/secrets/payment-key", { value: "only a sample", hosts: "role=web and env=prod" });
}

async function addModule(drover: Drover): Promise<void> {
  const folder = join(drover.folder, "latency");
  for (const [name, text] of Object.entries(MODULE)) write(join(folder, name), text);
  execFileSync(resolve(setting("DROVER_BIN", "the folder that holds drover"), "drover"), ["module", "publish", folder], {
    env: { HOME: drover.folder, DROVER_URL: drover.url, DROVER_TOKEN: drover.token },
    stdio: "pipe",
  });
  for (let round = 0; round < 4; round++) {
    await drover.api("POST", "/jobs?wait=60", { target: "web-1,web-2", module: "latency" });
  }
}

/** Returns the id of one that has run several times. */
async function addCrons(drover: Drover): Promise<string> {
  const add = (name: string, rule: string, job: object, more = {}) =>
    drover.api<Job>("POST", "/crons", { name, rule, job, ...more });
  const run = async ({ id }: Job) => {
    const { job_id } = await drover.api<{ job_id: string }>("POST", `/crons/${id}/run`);
    await drover.api("GET", `/jobs/${job_id}?wait=60`);
  };
  const backup = await add("nightly-backup", "30 2 * * *", shell("role=db", "appctl backup"), { zone: "Europe/Berlin" });
  await add("rotate-logs", "0 */4 * * *", shell("role=web", "appctl rotate"), { mode: "agent" });
  await add("warm-cache", "*/30 6-20 * * *", shell("role=web", "appctl warm"));
  await add("weekly-report", "0 7 * * mon", shell("ci-1", "appctl report"), { paused: true });
  for (let round = 0; round < 5; round++) await run(backup);
  await run(await add("renew-certificates", "15 4 * * *", shell("web-1", "appctl renew")));
  return backup.id;
}

/** Fills a scheduler that has no hosts yet, and returns the ids of what has a page of its own. */
export async function fill(drover: Drover) {
  const post = async (path: string, body: object) => (await drover.api<Job>("POST", path, body)).id;
  await addHosts(drover);
  await addAccess(drover);
  // The scheduler refuses these deliveries, which gives them something to say.
  const webhook = await post("/webhooks", { url: `${drover.url}/api/v1/alerts`, events: ["job_failed", "queue_failed"] });
  const [cron] = await Promise.all([addCrons(drover), addModule(drover)]);

  await drover.api("PUT", `/queue-definitions/${DEPLOY.name}`, DEPLOY);
  const deploy = (version: string) => post("/queues?wait=60", { definition: DEPLOY.name, values: { version } });
  await Promise.all(["2.3.9", "2.4.0"].map(deploy));
  const queue = await deploy("2.4.1");
  const waitingQueue = await post("/queues", {
    name: "fail-over",
    steps: [
      { id: "go-ahead", confirm: true },
      { id: "promote", needs: ["go-ahead"], target: "db-2", run: "appctl promote" },
    ],
  });

  const longJob = await post("/jobs?wait=60", shell("ci-1", "appctl build"));
  const failedJob = await post("/jobs?wait=60", { ...shell("role=web or role=db", "appctl check"), reason: "Before the sale" });
  const runningJob = await post("/jobs", { ...shell("role=web", "appctl reindex"), batch: "2" });
  await drover.publishAgent("0.2.0", "/bin/false");
  await post("/jobs?wait=60", { target: "ci-1", module: "agent-update", params: { version: "0.2.0" } });
  // Last, since it would hold up the work above.
  await drover.api("PUT", "/approval-rules/databases", { hosts: "role=db", min_hosts: 2, approver_groups: ["ops"] });
  const heldJob = await post("/jobs", { ...shell("role=db", "appctl upgrade"), batch: "1", reason: "Security patch" });
  const changes = await drover.api<List<{ seq: number }>>("GET", "/audit?action=host_config.set");
  return { webhook, cron, queue, waitingQueue, longJob, failedJob, runningJob, heldJob, entry: changes.items[0]?.seq };
}
