// The pages Run and Job.

import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";

import { expect, type Page } from "@playwright/test";

import type { Job, List } from "./drover.js";
import { button, card, confirm, copied, expectUnavailable, field, link, test } from "./fixtures.js";

const jobState = (page: Page) => page.getByRole("status", { name: "State of the job" });
const matches = (page: Page) => page.getByRole("status", { name: "Matching hosts" });
const target = (page: Page) => page.getByRole("combobox", { name: "Target" });
const squares = (page: Page) => page.getByRole("link", { name: /^\w+-\d: / });
const output = (page: Page, host: string) => page.getByRole("log", { name: `stdout of ${host}` });

async function downloaded(page: Page, name: string): Promise<Buffer> {
  const [download] = await Promise.all([page.waitForEvent("download"), link(page, name).first().click()]);
  return readFileSync(await download.path());
}

async function run(page: Page, hosts: string, command: string, count: string): Promise<void> {
  await link(page, "Run").click();
  await target(page).fill(hosts);
  await page.getByLabel("Command").fill(command);
  await confirm(page, "Review", `Run on ${count}`);
}

test("Run completes a target, plans batches and confirms, and its copied commands work", async ({ admin: page, demo }) => {
  await link(page, "Run").click();
  await target(page).pressSequentially("db-1 or ro");
  await expect(page.getByRole("listbox", { name: "Completions" }).getByRole("option")).toHaveText(["role=db", "role=web"]);
  for (const key of ["ArrowDown", "ArrowDown", "Enter"]) await page.keyboard.press(key);
  await expect(target(page)).toHaveValue("db-1 or role=web");
  await expect(matches(page)).toHaveText("4 hosts: db-1, web-1, web-2, web-3");
  await expect(card(page, "Plan")).toContainText("4 hosts at once.");

  const command = `echo "it's $((6 * 7))" 'on $HOME!'`;
  await page.getByLabel("Command").fill(command);
  await page.getByText("Batches, user, timeouts and secrets").click();
  await page.getByLabel("Timeout").fill("soon");
  await button(page, "Review").click();
  await expect(page.getByRole("alert")).toContainText("`soon` is not a length of time");
  await page.getByLabel("Timeout").fill("90s");
  await page.getByLabel("Batches", { exact: true }).fill("1,50%");
  await expect(card(page, "Plan")).toContainText(/4 hosts in 3 batches:\s*1\s*2\s*1/);

  for (const name of ["Copy as CLI", "Copy as curl"]) {
    expect(await demo.shell(await copied(page, name)).succeeded(), name).toContain("it's 42 on $HOME!");
  }

  await button(page, "Review").click();
  const dialog = page.getByRole("dialog", { name: "Run this command on 4 hosts?" });
  for (const text of ["db-1, web-1, web-2, web-3", command, "in 3 batches"]) await expect(dialog).toContainText(text);
  await button(dialog, "Run on 4 hosts").dblclick();
  await expect(jobState(page)).toContainText("succeeded");
  await expect(output(page, "db-1")).toHaveText("it's 42 on $HOME!");
  const job = { target: "db-1 or role=web", batch: "1,50%", timeout_s: 90, counts: { succeeded: 4 } };
  expect((await demo.api<List<Job>>("GET", "/jobs")).items).toMatchObject([job, job, job]);

  await button(page, "Run again").click();
  await expect(target(page)).toHaveValue(job.target);
  await target(page).fill("web-1");
  await expect(page).toHaveURL(/target=web-1/);
  await page.reload();
  await expect(target(page)).toHaveValue("web-1");
  await expect(page.getByLabel("Command")).toHaveValue(command);
  await expect(page.getByLabel("Batches", { exact: true })).toHaveValue("1,50%");
  await link(page, "Jobs").click();
  await expect(page.getByRole("row", { name: command })).toHaveText(Array(3).fill(/4 succeeded/));
});

test("a module's form is made from its manifest", async ({ admin: page, demo }) => {
  const folder = join(demo.folder, "greet");
  mkdirSync(folder);
  writeFileSync(join(folder, "worker.sh"), 'echo "$DROVER_PARAM_WORD $DROVER_PARAM_WHO $DROVER_PARAM_TIMES"\n');
  writeFileSync(
    join(folder, "module.toml"),
    `name = "greet"
     version = "1"
     language = "shell"
     description = "Says a word"
     params.word = { choices = ["hello", "bye"] }
     params.who = { description = "Whom to greet." }
     params.times = { type = "integer", default = 2 }`,
  );
  await page.goto(`${demo.url}/run?target=web-1`);
  await demo.shell(`drover module publish '${folder}'`).succeeded();
  await page.getByLabel("Module").selectOption("greet");
  await expect(page.getByText("Says a word")).toBeVisible();
  await page.reload();
  await expect(page.getByLabel("Module")).toHaveValue("greet");
  await expect(page.getByLabel("who")).toHaveAccessibleDescription("Whom to greet. Required.");
  await page.getByLabel("word").selectOption("bye");
  await button(page, "Review").click();
  await expect(page.getByRole("alert")).toContainText("who");

  await page.getByLabel("who").fill("all of you");
  expect(await demo.shell(await copied(page, "Copy as CLI")).succeeded()).toContain("bye all of you 2");
  await confirm(page, "Review", "Run on 1 host");
  await expect(output(page, "web-1")).toHaveText("bye all of you 2");
});

test("a file is put on a host and fetched back", async ({ admin: page, demo }) => {
  const [path, buffer] = [join(demo.folder, "sent"), Buffer.from([0, 255, 10, 13, 200])];
  await page.goto(`${demo.url}/run?target=web-1&module=put`);
  await field(page, "File").setInputFiles({ name: "sent", mimeType: "application/octet-stream", buffer });
  await expect(page.getByText("Uploaded 5 bytes.")).toBeVisible();
  await field(page, "Path on the host").fill(path);
  await confirm(page, "Review", "Run on 1 host");
  await expect(jobState(page)).toContainText("succeeded");
  expect(readFileSync(path)).toEqual(buffer);

  await button(page, "Run again").click();
  await field(page, "Module").selectOption("get");
  await field(page, "Path on the host").fill(path);
  await confirm(page, "Review", "Run on 1 host");
  await link(page, "web-1: succeeded").click();
  expect(await downloaded(page, "Download the file")).toEqual(buffer);
});

test("a job's totals are live, the odd host comes first with a diff, and only it is retried", async ({ admin: page, demo }) => {
  const [gate, mended] = [demo.gate(), join(demo.folder, "mended")];
  const odd = `[ $DROVER_HOST = db-2 -a ! -e '${mended}' ]`;
  await run(page, "*", `echo same; if ${odd}; then ${gate.command}; echo broken; exit 3; fi; echo fine`, "5 hosts");
  for (const name of ["5 hosts", "4 succeeded", "1 running", "db-2: running"]) await expect(link(page, name)).toBeVisible();
  await expect(squares(page)).toHaveCount(5);
  await expect(output(page, "db-2")).toHaveText("same");
  await expect(jobState(page)).toContainText("running");
  await expectUnavailable(page, ["Retry failed"], "The job has not ended.");

  gate.open();
  await expect(jobState(page)).toContainText("failed");
  await expect(link(page, "db-2: failed")).toBeVisible();
  const groups = page.getByRole("heading", { level: 2 });
  await expect(groups).toHaveText(["db-2", /^db-1\s*web-1\s*web-2\s*web-3$/]);
  await expect(page.getByRole("log")).toHaveText(["same\nbroken", "same\nfine"]);
  await expect(card(page, "db-2")).toContainText("exit 3");
  const difference = page.getByRole("group").filter({ hasText: "Difference from the largest group (4 hosts)" });
  await expect(difference.locator(".line:visible")).toHaveText(["same", "- fine", "+ broken"]);
  await link(page, "1 failed").click();
  await expect(groups).toHaveText(["db-2"]);

  writeFileSync(mended, "");
  await button(page, "Retry failed").click();
  await button(page.getByRole("dialog", { name: "Run it again on 1 host?" }), "Retry").click();
  await expect(jobState(page)).toContainText("succeeded");
  await expect(squares(page)).toHaveAccessibleName("db-2: succeeded");
  await link(page, "the job that it retries").click();
  await expect(jobState(page)).toContainText("failed");
});

test("a log follows its end until it is scrolled, and can be searched, linked and downloaded", async ({ admin: page, demo }) => {
  const [more, last] = [demo.gate("more"), demo.gate("last")];
  const { id } = await demo.startJob("web-1", `seq 2000; ${more.command}; seq 2001 3000; ${last.command}; printf '\\033[31mred\\n'`);
  await page.goto(`${demo.url}/jobs/${id}`);
  await link(page, "web-1: running").click();
  const log = output(page, "web-1");
  const line = (text: string) => log.getByText(text, { exact: true });
  await expect(page.getByText("2000 lines")).toBeVisible();
  await log.scrollIntoViewIfNeeded();
  await expect(line("2000")).toBeInViewport();
  more.open();
  await expect(line("3000")).toBeInViewport();
  expect(await log.getByRole("link").count()).toBeLessThan(200);

  await log.press("Home");
  await expect(line("1")).toBeInViewport();
  last.open();
  await expect(page.getByText("3001 lines")).toBeVisible();
  await expect(line("1")).toBeInViewport();

  await page.getByLabel("Search the log").fill("%32");
  await expect(page.getByText("0 matching lines")).toBeVisible();
  await page.getByLabel("Search the log").fill("red");
  await expect(log).toHaveText("red");
  await expect(line("red")).toHaveClass(/ansi-1/);
  await page.getByLabel("Search the log").fill("234");
  await expect(page.getByText("13 matching lines")).toBeVisible();
  await link(log, "Line 1234").click();
  await expect(line("1235")).toBeVisible();
  await page.reload();
  await log.scrollIntoViewIfNeeded();
  await expect(line("1234")).toBeInViewport();

  const numbers = Array.from({ length: 3000 }, (_, at) => `${at + 1}\n`).join("");
  expect(String(await downloaded(page, "Download"))).toBe(`${numbers}\x1b[31mred\n`);
});

test("an operator runs and cancels on its own hosts, and an auditor only watches", async ({ operator, auditor, demo }) => {
  const reason = "This needs the run permission.";
  await link(operator, "Run").click();
  await target(operator).fill("db-1");
  await expect(matches(operator)).toHaveText("No host matches.");
  await run(operator, "*", `echo started; ${demo.gate().command}`, "3 hosts");
  await expect(operator.getByRole("log")).toHaveText(["started", "started", "started"]);

  await auditor.getByRole("link", { name: "echo started" }).click();
  await expect(output(auditor, "web-1")).toHaveText("started");
  await expectUnavailable(auditor, ["Pause", "Cancel", "Retry failed", "Run again"], reason);

  await confirm(operator, "Pause", "Pause the job");
  await expect(jobState(auditor)).toContainText("paused");
  await confirm(operator, "Resume", "Resume the job");
  await expect(jobState(auditor)).toContainText("running");
  await button(operator, "Cancel").click();
  await button(operator.getByRole("dialog", { name: "Cancel this job on 3 hosts?" }), "Cancel the job").click();
  for (const page of [operator, auditor]) await expect(jobState(page)).toContainText("cancelled");
  await expectUnavailable(operator, ["Cancel"], "The job has ended.");
  expect((await demo.api<List<Job>>("GET", "/jobs")).items).toMatchObject([{ owner: "operator", counts: { cancelled: 3 } }]);

  const { id } = await demo.finishJob("*", "echo $DROVER_HOST");
  await operator.goto(`${demo.url}/jobs/${id}`);
  await expect(operator.getByRole("log")).toHaveText(["web-1", "web-2", "web-3"]);
  await expect(squares(operator)).toHaveCount(3);
  await operator.goto(`${demo.url}/jobs/${id}?host=db-1`);
  await expect(operator.getByRole("heading", { name: "Not found" })).toBeVisible();

  await link(auditor, "Run").click();
  await target(auditor).fill("*");
  await expect(matches(auditor)).toContainText("5 hosts");
  await expectUnavailable(auditor, ["Review"], reason);
});
