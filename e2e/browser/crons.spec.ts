import { mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";

import { expect, type Page } from "@playwright/test";

import type { Drover, List } from "./drover.js";
import { answer, button, confirm, expectUnavailable, field, fill, link, row, signInByLink, test } from "./fixtures.js";
import { freePort } from "./processes.js";

const NEEDS_RUN = "This needs the run permission.";

const state = (page: Page) => page.getByRole("status", { name: "State of the cron" });

/** Without what any change, or the passing of time, alters. */
async function stored(drover: Drover, name: string): Promise<object> {
  const cron = await drover.api<object>("GET", `/crons/${name}`);
  return { ...cron, version: null, updated_at: null, next_at: null };
}

test("an operator writes a cron, whose rule is told in words, and an auditor follows its runs", async ({ demo, operator, auditor }) => {
  await link(auditor, "Crons").click();
  await expectUnavailable(auditor, ["New cron"], NEEDS_RUN);
  await link(operator, "Crons").click();
  await button(operator, "New cron").first().click();
  const meaning = operator.getByRole("status", { name: "Meaning of the rule" });
  await fill(operator, { Rule: "0 25 * * *" });
  await expect(meaning).toContainText(/cannot read the rule/i);
  await fill(operator, { Rule: "15 9 * * mon", Zone: "Mars/Olympus" });
  await expect(meaning).toContainText("Mars/Olympus");
  await fill(operator, { Zone: "Asia/Tokyo" });
  await expect(meaning).toContainText("At 09:15, on Monday");
  await expect(meaning.getByText(/^Monday.* 09:15:00 (GMT\+9|JST)$/)).toHaveCount(5);

  await fill(operator, { Name: "report", Rule: "0 0 29 2 *", Target: "role=web", Command: "echo '<i>sent</i>'", Splay: "soon" });
  await field(operator, "Fired by").selectOption("agent");
  await field(operator, "On overlap").selectOption("queue");
  await field(operator, "Catch up on missed slots").check();
  await button(operator, "Review").click();
  await expect(operator.getByRole("alert")).toContainText("`soon` is not a length of time");
  await fill(operator, { Splay: "1s", "Missed after": "5m" });
  await button(operator, "Review").click();
  await expect(operator.getByRole("dialog", { name: "Add report?" })).toContainText("It matches 3 hosts now");
  await answer(operator, "Add the cron");
  await expect(operator.getByText("each host; 3 of 3 have this version")).toBeVisible();
  await expect(operator.getByRole("heading", { name: "It has not run yet" })).toBeVisible();
  const policies = { mode: "agent", overlap: "queue", catch_up: true, splay_s: 1, lateness_s: 300 };
  expect(await stored(demo, "report")).toMatchObject({ ...policies, zone: "Asia/Tokyo", owner: "operator" });

  await link(auditor, "report").click();
  await expectUnavailable(auditor, ["Remove", "Pause", "Edit", "Run now"], NEEDS_RUN);
  await button(operator, "Edit").click();
  await fill(operator, { Rule: "*/2 * * * * *" });
  await confirm(operator, "Review", "Save the cron");
  await expect(auditor.getByText("Every 2 seconds")).toBeVisible();
  await link(auditor.getByRole("navigation", { name: "Sections" }), "Hosts").click();
  for (const host of ["web-1", "web-2", "web-3"]) await expect(row(auditor, host)).toContainText("succeeded");
  await confirm(operator, "Pause", "Pause the cron");
  await expect(state(auditor)).toContainText("paused");
  const strip = auditor.getByRole("group", { name: "Recent runs by their duration" });
  await strip.getByRole("link", { name: /web-2, succeeded, [\d.]+ m?s$/ }).first().click();
  await expect(auditor.getByRole("log")).toContainText("<i>sent</i>");

  await button(operator, "Run now").click();
  await expect(operator.getByRole("dialog")).toContainText("3 hosts");
  await answer(operator, "Run it now");
  await expect(link(operator, "web-3: succeeded")).toBeVisible();
  await operator.goBack();
  await expect(row(operator, "on request")).toContainText("succeeded");
  await confirm(operator, "Remove", "Remove the cron");
  await expect(operator.getByRole("heading", { name: "No crons yet" })).toBeVisible();
});

test("editing keeps every field that was not changed, and the coming day shows what is due", async ({ demo, admin, operator }) => {
  await demo.api("PUT", "/secrets/db", { value: "hunter2-hunter2", hosts: "*" });
  const options = { timeout_s: 90, deliver_within_s: 86_400, batch: "1,50%", batch_wait_s: 5, max_failures: "10%", secrets: { PW: "db" } };
  const policies = { zone: "Europe/Oslo", overlap: "allow", lateness_s: 3700, catch_up: true, splay_s: 45, paused: true };
  const job = { target: "role=db", module: "shell", params: { script: "#!/bin/sh\n  echo 'a: b'\n\n" }, reason: "Ticket 7", ...options };
  const steps = [
    { id: "no", target: "*", run: "! test -e lock # yes\n", retries: 2, backoff_s: 7, ...options },
    { id: "1.0", target: { step: "no", states: ["failed"] }, needs: ["no"], when: "failure", confirm: true, run: "true" },
  ];
  const queue = { name: "null", params: { depth: { type: "integer", default: 4 } }, values: { depth: 5 }, max_parallel: 2, steps };
  for (const [name, work] of Object.entries({ job: { job }, queue: { queue } })) {
    await demo.api("POST", "/crons", { name, rule: "@daily", ...policies, ...work });
    const before = await stored(demo, name);
    await admin.goto(`${demo.url}/crons/${name}/edit`);
    await fill(admin, { Rule: "0 4 * * *" });
    await confirm(admin, "Review", "Save the cron");
    await expect(admin.getByText("At 04:00, every day")).toBeVisible();
    expect(await stored(demo, name)).toEqual({ ...before, rule: "0 4 * * *" });
  }

  await button(admin, "Edit").click();
  await button(admin, "Review").click();
  await demo.api("PATCH", "/crons/queue", { splay_s: 1 });
  await button(admin, "Save the cron").click();
  await expect(admin.getByRole("dialog").getByRole("alert")).toContainText(/version|changed/);
  expect(await stored(demo, "queue")).toMatchObject({ splay_s: 1 });

  // Half an hour off, so that no firing falls on the edge of the day.
  const minute = (new Date().getUTCMinutes() + 30) % 60;
  for (const [name, rule, target] of [["hourly", `${minute} * * * *`, "web-1"], ["vacuum", `${minute} */6 * * *`, "db-1"]]) {
    await demo.api("POST", "/crons", { name, rule, job: { target, module: "ping" } });
  }
  for (const page of [admin, operator]) await page.goto(`${demo.url}/crons?tab=coming-24-hours`);
  const due = (page: Page) => page.locator(".time-line:not(.headers)");
  await expect(due(admin)).toHaveCount(2);
  await expect(due(admin).filter({ hasText: "vacuum" }).locator(".mark")).toHaveCount(4);
  await expect(due(operator).getByRole("link")).toHaveText(["hourly"]);
  await expect(operator.getByRole("img", { name: "every hour" }).locator(".mark")).toHaveCount(24);

  await link(admin, "All").click();
  await field(admin, "State").selectOption("paused");
  await expect(admin.getByRole("table").getByRole("link")).toHaveText(["job", "queue"]);
  await field(admin, "Only failing or overdue").check();
  await link(admin, "Clear the filter").click();
  await expect(row(admin, "hourly")).toContainText("active");
});

test("a host's own crontabs are shown and imported once", async ({ drover, page }) => {
  const root = join(drover.folder, "root");
  mkdirSync(join(root, "etc/cron.d"), { recursive: true });
  writeFileSync(join(root, "etc/crontab"), "17 3 * * * root echo '<b>rotated</b>'\n");
  writeFileSync(join(root, "etc/cron.d/late"), "0 25 * * * root true\n");
  await drover.startServer(await freePort(), []);
  const { token } = await drover.api<{ token: string }>("POST", "/join-tokens", {});
  drover.startAgent("old-1", ["--join", token, "--crontab-root", root]);
  await expect.poll(() => drover.api<List<object>>("GET", "/hosts")).toMatchObject({ items: [{ online: true }] });

  await signInByLink(page, drover);
  await page.goto(`${drover.url}/hosts/old-1?tab=crontabs`);
  await expect(page.getByRole("heading", { name: "/etc/crontab" })).toBeVisible();
  await expect(page.getByText("17 3 * * * root echo '<b>rotated</b>'")).toBeVisible();
  await link(page, "Import these").click();
  await expect(field(page, "Hosts")).toHaveValue("old-1");
  await button(page, "Import").click();
  await expect(page.getByRole("heading", { name: "Created, and paused" })).toBeVisible();
  await expect(row(page, "/etc/cron.d/late")).toContainText(/cannot read the rule/i);
  await button(page, "Import").click();
  await expect(page.getByRole("heading", { name: "Imported before" })).toBeVisible();
  await row(page, "17 3 * * *").getByRole("link").click();
  await confirm(page, "Resume", "Resume the cron");
  await expect(page.getByText("each host; 1 of 1 have this version")).toBeVisible();
  await expect(state(page)).toContainText("active");
});

test("an operator imports a pasted crontab, and an auditor can neither import nor read a host's", async ({ demo, operator, auditor }) => {
  for (const page of [operator, auditor]) await page.goto(`${demo.url}/crons?tab=import`);
  await fill(operator, { Hosts: "web-1", Crontab: "30 2 * * * backup\nnonsense\n", Zone: "Europe/Oslo" });
  await button(operator, "Import").click();
  await expect(row(operator, "30 2 * * *")).toContainText(/paused.*Europe\/Oslo/);
  await expect(operator.getByRole("heading", { name: "Not imported" })).toBeVisible();
  await expectUnavailable(auditor, ["Import"], NEEDS_RUN);
  await auditor.goto(`${demo.url}/hosts/web-1?tab=crontabs`);
  await expect(auditor.getByRole("heading", { name: "You may not see this" })).toBeVisible();
});
