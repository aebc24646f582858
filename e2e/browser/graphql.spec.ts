import { expect } from "@playwright/test";
import { auditServer } from "graphql-http";
import { type Client, CloseCode, createClient } from "graphql-ws";
import WebSocket from "ws";

import type { List } from "./drover.js";
import { test as base, signInByLink } from "./fixtures.js";

interface Event {
  kind: string;
  host: string | null;
  jobId: string | null;
  state: string | null;
}

const test = base.extend<{ connect: (token: string) => Client }>({
  connect: async ({ demo }, use) => {
    const clients: Client[] = [];
    await use((token) => {
      const client = createClient({
        url: `${demo.url.replace("http", "ws")}/graphql`,
        webSocketImpl: WebSocket,
        connectionParams: { authorization: `Bearer ${token}` },
        retryAttempts: 0,
      });
      clients.push(client);
      return client;
    });
    await Promise.allSettled(clients.map(async (client) => client.dispose()));
  },
});

/** The values of an operation's only field. */
async function* values<T>(client: Client, query: string, variables?: Record<string, unknown>): AsyncGenerator<T> {
  for await (const result of client.iterate<Record<string, T>>({ query, variables })) {
    expect(result.errors).toBeUndefined();
    yield* Object.values(result.data ?? {});
  }
}

/** Reads up to and including the first value that `isLast` accepts, and leaves the stream open. */
async function readUntil<T>(stream: AsyncGenerator<T>, isLast: (value: T) => boolean): Promise<T[]> {
  const seen: T[] = [];
  for (let next = await stream.next(); !next.done; next = await stream.next()) {
    seen.push(next.value);
    if (isLast(next.value)) return seen;
  }
  throw new Error(`the stream ended early, after ${JSON.stringify(seen)}`);
}

async function readAll<T>(stream: AsyncGenerator<T>): Promise<T[]> {
  const seen: T[] = [];
  for await (const value of stream) seen.push(value);
  return seen;
}

/** Returns once the subscription is live, which its opening `RESYNC` shows. */
async function events(client: Client): Promise<AsyncGenerator<Event>> {
  const stream = values<Event>(client, "subscription { events { kind host jobId state } }");
  expect((await stream.next()).value).toMatchObject({ kind: "RESYNC" });
  return stream;
}

test("every MUST of the GraphQL over HTTP audit passes", async ({ demo }) => {
  const fetchFn = (url: string, init?: RequestInit) => {
    const headers = new Headers(init?.headers);
    headers.set("authorization", `Bearer ${demo.token}`);
    return fetch(url, { ...init, headers });
  };
  const results = await auditServer({ url: `${demo.url}/graphql`, fetchFn });
  const failures = results.flatMap((result) => (result.status === "ok" ? [] : [`${result.name}: ${result.reason}`]));
  expect(results.filter((result) => result.name.startsWith("MUST"))).not.toHaveLength(0);
  expect(failures.filter((failure) => failure.startsWith("MUST"))).toEqual([]);
});

test("a query works over the socket", async ({ demo, connect }) => {
  const hosts = await readAll(values(connect(demo.token), `{ hosts(target: "db-*") { nodes { name online } } }`));
  expect(hosts).toEqual([{ nodes: ["db-1", "db-2"].map((name) => ({ name, online: true })) }]);
});

test("the socket refuses a bad token", async ({ connect }) => {
  const answer = readAll(values(connect("wrong"), "{ me { user { name } } }"));
  expect(await answer.catch((closed: CloseEvent) => closed.code)).toBe(CloseCode.Forbidden);
});

test("events tell of hosts and jobs", async ({ demo, connect }) => {
  const stream = await events(connect(demo.token));
  const agent = await demo.enrol("sixth");
  const online = await readUntil(stream, (event) => event.host === "sixth" && event.state === "online");
  expect(online.at(-1)).toMatchObject({ kind: "HOST" });

  const job = await demo.startJob("sixth", "true");
  const ran = await readUntil(stream, (event) => event.kind === "JOB" && event.state === "succeeded");
  expect(ran).toContainEqual({ kind: "EXECUTION", host: "sixth", jobId: job.id, state: "succeeded" });
  expect(ran.at(-1)).toMatchObject({ jobId: job.id });

  await agent.kill();
  const offline = await readUntil(stream, (event) => event.state === "offline");
  expect(offline.at(-1)).toMatchObject({ kind: "HOST", host: "sixth" });
});

test("output comes while the command runs, and then ends", async ({ demo, connect }) => {
  type Chunk = { host: string; stream: string; offset: number; base64: string; ended: boolean };
  const gate = demo.gate();
  const { id } = await demo.startJob("web-1", `echo first; ${gate.command}; echo second`);
  const query = "subscription ($id: String!) { output(id: $id) { host stream offset base64 ended } }";
  const stream = values<Chunk>(connect(demo.token), query, { id });
  const chunk = { host: "web-1", stream: "STDOUT", ended: false };
  expect((await stream.next()).value).toEqual({ ...chunk, offset: 0, base64: btoa("first\n") });

  gate.open();
  expect(await readAll(stream)).toMatchObject([
    { ...chunk, offset: 6, base64: btoa("second\n") },
    { base64: "", ended: true },
  ]);
});

test("auditExport streams the log from its start", async ({ demo, connect }) => {
  type Entry = { seq: number; hash: string };
  const { items } = await demo.api<List<Entry>>("GET", "/audit?after_seq=0&limit=1000");
  const parts = await readAll(values<string>(connect(demo.token), "subscription { auditExport(format: JSONL) }"));
  const exported = parts.flatMap((part) => part.split("\n").filter(Boolean)).map((line) => JSON.parse(line) as Entry);
  expect(exported[0]).toMatchObject({ seq: 1 });
  expect(exported.slice(0, items.length)).toMatchObject(items.map(({ seq, hash }) => ({ seq, hash })));
});

test("a limited viewer's subscriptions show only permitted hosts", async ({ demo, connect }) => {
  await demo.api("POST", "/users", { name: "dba" });
  await demo.api("POST", "/grants", { user: "dba", role: "viewer", hosts: "role=db" });
  const client = connect((await demo.api<{ token: string }>("POST", "/tokens", { user: "dba" })).token);
  const stream = await events(client);

  // The hidden job ends first, so any event of it would come before the other's last.
  const hidden = await demo.startJob("web-1", "echo hidden");
  await demo.api("GET", `/jobs/${hidden.id}?wait=60`);
  const { id } = await demo.startJob("*", 'echo "$DROVER_HOST"');
  const seen = await readUntil(stream, (event) => event.jobId === id && event.kind === "JOB" && event.state === "succeeded");
  expect(new Set(seen.flatMap((event) => event.host ?? []))).toEqual(new Set(["db-1", "db-2"]));
  expect(seen.map((event) => event.jobId)).not.toContain(hidden.id);

  const query = "subscription ($id: String!) { output(id: $id) { base64 } }";
  const chunks = await readAll(values<{ base64: string }>(client, query, { id }));
  expect(chunks.map((chunk) => atob(chunk.base64)).filter(Boolean).sort()).toEqual(["db-1\n", "db-2\n"]);
});

test("GraphiQL runs a query with the session cookie", async ({ page, demo }) => {
  await signInByLink(page, demo);
  await page.goto(`${demo.url}/graphiql`);
  await page.getByRole("button", { name: /Execute query/ }).click();
  await expect(page.getByRole("region", { name: "Result Window" })).toContainText('"name": "db-1"');
});

test("the REST explorer makes a call with the session cookie", async ({ page, demo }) => {
  await signInByLink(page, demo);
  await page.goto(`${demo.url}/api/v1/docs`);
  await page.getByText("Lists the hosts that you can see").click();
  await page.getByRole("button", { name: "Try it out" }).click();
  await page.getByRole("button", { name: "Execute" }).click();
  await expect(page.locator(".live-responses-table")).toContainText('"name": "db-1"');
});
