import { execFileSync } from "node:child_process";

import { expect, type Page } from "@playwright/test";

import type { Drover, Job, List } from "./drover.js";
import { expectSignedIn, sessionCookie, signInByLink, signOut, test } from "./fixtures.js";

const HOSTS = ["db-1", "db-2", "web-1", "web-2", "web-3"];

const hostState = (page: Page, name: string) => page.getByRole("row", { name }).getByRole("cell").nth(1);
const jobState = (page: Page) => page.getByRole("status", { name: "State of the job" });
const output = (page: Page, host: string, stream = "stdout") => page.getByRole("log", { name: `${stream} of ${host}` });

async function run(page: Page, drover: Drover, target: string, command: string, hosts: string): Promise<void> {
  await signInByLink(page, drover);
  await page.getByRole("link", { name: "Run", exact: true }).click();
  await page.getByLabel("Target", { exact: true }).fill(target);
  await page.getByLabel("Command").fill(command);
  await page.getByRole("button", { name: "Review" }).click();
  await page.getByRole("button", { name: `Run on ${hosts}`, exact: true }).click();
}

test("the sign-in link works once", async ({ page, demo }) => {
  await signInByLink(page, demo);
  await expect(page).toHaveURL(`${demo.url}/hosts`);

  await page.goto("about:blank");
  await page.context().clearCookies();
  await page.goto(demo.link);
  await expect(page.getByRole("alert")).toContainText("link");
  expect(await sessionCookie(page)).toBeUndefined();
});

test("hosts come and go with no reload", async ({ page, demo }) => {
  await signInByLink(page, demo);
  for (const host of HOSTS) await expect(hostState(page, host)).toContainText("online");
  await expect(page.locator("tbody tr")).toHaveCount(5);
  let loads = 0;
  page.on("load", () => loads++);

  const agent = await demo.enrol("sixth");
  await expect(hostState(page, "sixth")).toContainText("online");
  await agent.kill();
  await expect(hostState(page, "sixth")).toContainText("offline");
  expect(loads).toBe(0);
});

test("a command runs on every host", async ({ page, demo }) => {
  await run(page, demo, "*", "uname -a", "5 hosts");
  const expected = execFileSync("uname", ["-a"], { encoding: "utf8" });
  for (const host of HOSTS) await expect(output(page, host)).toHaveText(expected);
  await expect(jobState(page)).toContainText("succeeded");

  await page.getByRole("link", { name: "Jobs" }).click();
  await expect(page.getByRole("row", { name: "uname -a" })).toContainText("5 succeeded");
});

test("output shows while the command still runs", async ({ page, demo }) => {
  const gate = demo.gate();
  await run(page, demo, "web-1", `echo first; ${gate.command}; echo second`, "1 host");
  await expect(output(page, "web-1")).toHaveText("first");
  await expect(jobState(page)).toContainText("running");

  gate.open();
  await expect(jobState(page)).toContainText("succeeded");
  await expect(output(page, "web-1")).toHaveText("first\nsecond");
});

test("HTML in a command and its output stays text", async ({ page, demo }) => {
  const html = `<img class="injected" src="x" onerror="alert(1)"><b class="injected">&amp;</b>`;
  await run(page, demo, "web-1", `echo '${html}'; echo '${html}' >&2`, "1 host");
  await expect(output(page, "web-1")).toHaveText(html);
  await expect(output(page, "web-1", "stderr")).toHaveText(html);
  await expect(page.locator(".injected")).toHaveCount(0);
});

test("a running job can be cancelled", async ({ page, demo }) => {
  await run(page, demo, "web-1", `echo started; ${demo.gate().command}`, "1 host");
  await expect(output(page, "web-1")).toHaveText("started");

  page.once("dialog", (dialog) => void dialog.accept());
  await page.getByRole("button", { name: "Cancel" }).click();
  await expect(jobState(page)).toContainText("cancelled");
  await expect(page.getByRole("button", { name: "Cancel" })).toBeDisabled();
  expect((await demo.api<List<Job>>("GET", "/jobs")).items).toMatchObject([{ counts: { cancelled: 1 } }]);
});

test("scripts cannot read the session cookie, and signing out ends the session", async ({ page, demo }) => {
  await signInByLink(page, demo);
  const cookie = await sessionCookie(page);
  expect(cookie).toMatchObject({ httpOnly: true, sameSite: "Strict" });
  expect(await page.evaluate(() => document.cookie)).toBe("");
  const replay = () => fetch(`${demo.url}/api/v1/me`, { headers: { cookie: `${cookie?.name}=${cookie?.value}` } });
  expect((await replay()).status).toBe(200);

  await signOut(page);
  expect(await sessionCookie(page)).toBeUndefined();
  expect((await replay()).status).toBe(401);
});

test("only the right password signs in", async ({ page, demo }) => {
  const password = "correct horse battery staple";
  await demo.api("POST", "/users", { name: "ada", password });
  await demo.api("POST", "/grants", { user: "ada", role: "viewer" });
  const submit = async (attempt: string) => {
    await page.getByLabel("Name").fill("ada");
    await page.getByLabel("Password").fill(attempt);
    await page.getByRole("button", { name: "Sign in" }).click();
  };
  await page.goto(demo.url);

  await submit("not the password");
  await expect(page.getByRole("alert")).toContainText("password");
  expect(await sessionCookie(page)).toBeUndefined();

  await submit(password);
  await expectSignedIn(page, "ada");
  await expect(hostState(page, "web-1")).toContainText("online");
});
