import { mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";

import { expect, type Page } from "@playwright/test";

import { button, card, confirm, copied, expectUnavailable, hostLine, link, test } from "./fixtures.js";

const WEB = ["web-1", "web-2", "web-3"];
const ALL = ["db-1", "db-2", ...WEB];

const names = (page: Page) => page.getByRole("region", { name: "List of hosts" }).getByRole("link", { name: /^\w+-\d$/ });
const tab = (page: Page, name: string) => link(page.getByRole("navigation", { name: "Sections" }), name);

test("a search by target is a link, and leads to Run", async ({ admin: page, demo }) => {
  await link(page, "Hosts").click();
  await expect(page).toHaveURL(`${demo.url}/hosts`);
  await expect(names(page)).toHaveText(ALL);
  const search = page.getByRole("combobox", { name: "Search by target" });
  await search.pressSequentially("role=web and not web-2");
  await expect(names(page)).toHaveText(["web-1", "web-3"]);
  await page.reload();
  await expect(search).toHaveValue("role=web and not web-2");
  await expect(names(page)).toHaveText(["web-1", "web-3"]);

  await search.fill("(web-1");
  await expect(page.getByText("a `(` is not closed")).toBeVisible();
  await expect(names(page)).toHaveText(["web-1", "web-3"]);
  await search.fill("fact.os=plan9");
  await expectUnavailable(page, ["Run on these"], "No host matches.");
  await link(page, "Clear the filter").click();
  await expect(search).toHaveValue("");
  await expect(names(page)).toHaveText(ALL);

  await link(hostLine(page, "db-1"), "role=db").click();
  await expect(names(page)).toHaveText(["db-1", "db-2"]);
  await button(page, "Run on these").click();
  await expect(page.getByRole("status", { name: "Matching hosts" })).toHaveText("2 hosts: db-1, db-2");
  await page.goBack();
  await expect(names(page)).toHaveText(["db-1", "db-2"]);
});

test("hosts are enrolled, go offline, and are revoked and removed, with no reload", async ({ admin: page, demo }) => {
  let loads = 0;
  page.on("load", () => loads++);
  await link(page, "Hosts").click();
  for (const host of ALL) await expect(hostLine(page, host)).toContainText("online");
  await confirm(page, "Enrol hosts", "Make the command", { "How many hosts": "2", Labels: "role=cache" });
  const command = await copied(page, "Copy");
  await button(page, "Close").click();

  const agent = demo.shell(command, "cache-1");
  await expect(hostLine(page, "cache-1")).toContainText(/online.*role=cache/);
  await agent.kill();
  await expect(hostLine(page, "cache-1")).toContainText("offline");

  await tab(page, "Join tokens").click();
  await expect(page.getByRole("row", { name: "role=cache" }).getByRole("cell").nth(1)).toHaveText("1");
  await confirm(page, "Revoke", "Revoke the token");
  await expect(page.getByRole("heading", { name: "No join token can be used" })).toBeVisible();

  await tab(page, "Fleet").click();
  await link(page, "db-2").click();
  await confirm(page, "Revoke", "Revoke 1 host", { Reason: "stolen & gone" });
  await expect(page.getByRole("status", { name: "State of the host" })).toContainText("revoked");
  await expectUnavailable(page, ["Revoke", "Run"], "It has been revoked.");
  expect(await demo.api("GET", "/audit?action=host.revoke")).toMatchObject({ items: [{ actor: "admin", reason: "stolen & gone" }] });
  await link(page, "Run").click();
  await page.getByRole("combobox", { name: "Target" }).fill("db-*");
  await expect(page.getByRole("status", { name: "Matching hosts" })).toHaveText("1 host: db-1");
  await page.goBack();

  await confirm(page, "Remove", "Remove 1 host");
  await expect(names(page)).toHaveText(["cache-1", "db-1", ...WEB]);
  expect(loads).toBe(0);
});

test("a host's facts, labels, settings, history and crons", async ({ admin: page, demo }) => {
  const root = join(demo.folder, "root");
  mkdirSync(join(root, "etc"), { recursive: true });
  writeFileSync(join(root, "etc/crontab"), "5 4 * * * root rotate-logs\n");
  await demo.enrol("app-1", { old: "yes" }, ["--crontab-root", root]);
  await link(page, "Hosts").click();
  await tab(page, "Settings").click();
  await confirm(page, "Add settings", "Save", { Scope: "tier=gold", Variables: "GREETING=hello" });
  await expect(page.getByRole("row", { name: "tier=gold" })).toContainText("GREETING=hello");

  await tab(page, "Fleet").click();
  await link(page, "app-1").click();
  await expect(card(page, "Facts that it reports")).toContainText(/os\s*linux/);
  await confirm(page, "Edit labels", "Save", { Labels: "tier=gold" });
  await expect(card(page, "About").getByRole("link", { name: "=" })).toHaveText(["tier=gold"]);
  // The second edit needs the version that the first one made.
  for (const most of ["7", "9"]) {
    await confirm(page, "Edit its own", "Save", { "Commands at once": most });
    await expect(card(page, "Settings")).toContainText(new RegExp(`${most} at once.*GREETING=hello.*applied`));
  }

  await tab(page, "History").click();
  await expect(page.getByRole("heading", { name: "Nothing has run here" })).toBeVisible();
  await demo.finishJob("web-1", "echo elsewhere");
  await demo.finishJob("*", "echo $GREETING");
  await expect(page.getByRole("row")).toHaveText([/^Job/, /^echo \$GREETING/]);
  await link(page, "echo $GREETING").click();
  await expect(page.getByRole("log", { name: "stdout of app-1" })).toHaveText("hello");

  for (const [name, target] of Object.entries({ here: "tier=gold", elsewhere: "web-1" })) {
    await demo.api("POST", "/crons", { name, rule: "@yearly", job: { target, module: "ping" } });
  }
  await page.goBack();
  await tab(page, "Crons").click();
  await expect(page.getByRole("row")).toHaveText([/^Cron/, /^here/]);
  await tab(page, "Crontabs").click();
  await expect(page.getByText("5 4 * * * root rotate-logs")).toBeVisible();
});

test("an operator sees only its own hosts, and neither it nor an auditor manages any", async ({ operator, auditor, demo }) => {
  const reason = "This needs the manage_hosts permission.";
  for (const [page, hosts] of [[operator, WEB], [auditor, ALL]] as const) {
    await link(page, "Hosts").click();
    await expect(names(page)).toHaveText(hosts);
    await expectUnavailable(page, ["Enrol hosts"], reason);
    await tab(page, "Join tokens").click();
    await expect(page.getByRole("heading", { name: "You may not see this" })).toBeVisible();
    await page.goBack();
    await link(page, "web-1").click();
    await expect(card(page, "Facts that it reports")).toContainText("linux");
    await expectUnavailable(page, ["Revoke", "Remove", "Edit labels", "Edit its own"], reason);
  }
  await expect(button(operator, "Run")).toBeEnabled();
  await expectUnavailable(auditor, ["Run"], "This needs the run permission.");
  await button(auditor, "Revoke").press("Enter");
  await expect(auditor.getByText(reason)).toBeVisible();
  await expect(auditor.getByRole("dialog")).toBeHidden();

  await operator.goto(`${demo.url}/hosts/db-1`);
  await expect(operator.getByRole("heading", { name: "Not found" })).toBeVisible();
  await link(operator, "Hosts").click();
  await expect(names(operator)).toHaveText(WEB);
  await demo.api("PATCH", "/hosts/db-1", { labels: { role: "web" } });
  await demo.api("PATCH", "/hosts/web-3", { labels: { role: "db" } });
  await expect(names(operator)).toHaveText(["db-1", "web-1", "web-2"]);
});
