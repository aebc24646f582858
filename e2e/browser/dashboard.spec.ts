// Signing in, Home, the keyboard, and what holds for every page.

import { writeFileSync } from "node:fs";
import { join } from "node:path";

import { expect, type Page } from "@playwright/test";

import {
  button,
  card,
  expectSignedIn,
  expectUnavailable,
  field,
  hostLine,
  link,
  PASSWORD,
  sessionCookie,
  signInByLink,
  signOut,
  submitPassword,
  test,
} from "./fixtures.js";
import { freePort } from "./processes.js";

const tile = (page: Page, label: string) => page.getByRole("link", { name: new RegExp(`^${label}`) });
const title = (page: Page) => page.getByRole("heading", { level: 1 });

test("the link signs in once, scripts cannot read the cookie, and signing out ends the session", async ({ page, drover }) => {
  await drover.startServer(await freePort(), []);
  await signInByLink(page, drover);
  await expect(page).toHaveURL(`${drover.url}/`);
  const cookie = await sessionCookie(page);
  expect(cookie).toMatchObject({ httpOnly: true, sameSite: "Strict" });
  expect(await page.evaluate(() => document.cookie)).toBe("");
  const replay = () => fetch(`${drover.url}/api/v1/me`, { headers: { cookie: `${cookie?.name}=${cookie?.value}` } });
  expect((await replay()).status).toBe(200);

  await signOut(page);
  expect(await sessionCookie(page)).toBeUndefined();
  expect((await replay()).status).toBe(401);

  await page.goto(drover.link);
  await expect(page.getByRole("alert")).toContainText("link");
  expect(await sessionCookie(page)).toBeUndefined();
});

test("only the right password signs in, to the page that was asked for, until the user is disabled", async ({ page, drover }) => {
  await drover.startServer(await freePort(), []);
  await drover.enrol("web-1");
  await drover.api("POST", "/users", { name: "ada", password: PASSWORD });
  await drover.api("POST", "/grants", { user: "ada", role: "viewer" });
  await page.goto(`${drover.url}/hosts`);

  await submitPassword(page, "ada", "not the password");
  await expect(page.getByRole("alert")).toContainText("password");
  expect(await sessionCookie(page)).toBeUndefined();

  await submitPassword(page, "ada", PASSWORD);
  await expectSignedIn(page, "ada");
  await expect(hostLine(page, "web-1")).toContainText("online");

  await drover.api("PATCH", "/users/ada", { disabled: true });
  await expect(title(page)).toHaveText("Sign in to Drover");
});

test("with no hosts, Home gives a command that enrols one", async ({ page, drover }) => {
  await drover.startServer(await freePort(), []);
  await signInByLink(page, drover);
  await expect(page.getByRole("heading", { name: "No hosts yet" })).toBeVisible();
  drover.shell(await page.getByText("drover-agent --join").innerText());
  await expect(tile(page, "Offline hosts")).toHaveAccessibleName("Offline hosts 0 of 1 host");
  await expect(page.getByRole("heading", { name: "No jobs yet" })).toBeVisible();
});

test("Home counts what needs attention among the hosts that each role sees", async ({ admin, operator, auditor, demo }) => {
  const agent = await demo.enrol("db-3", { role: "db" });
  await demo.online("db-3");
  await agent.kill();
  await demo.finishJob("db-1", "exit 3");
  await demo.finishJob("web-1", "echo fine");
  await demo.api("PUT", "/approval-rules/careful", { hosts: "db-2" });
  await demo.startJob("db-2", "echo held");

  for (const page of [admin, auditor]) {
    await expect(tile(page, "Offline hosts")).toHaveAccessibleName("Offline hosts 1 of 6 hosts");
    await expect(tile(page, "Failed jobs")).toHaveAccessibleName(/^Failed jobs 1 /);
    await expect(tile(page, "Waiting for a person")).toHaveAccessibleName(/^Waiting for a person 1 /);
    await expect(tile(page, "Cluster problems")).toHaveAccessibleName("Cluster problems 0 all healthy");
    const chart = page.getByRole("img", { name: "Jobs started in each hour" });
    await expect(chart.getByTitle(/ 1 failed,/)).toBeVisible();
    await expect(link(page, "1 succeeded")).toBeVisible();
  }
  await expectUnavailable(auditor, ["Run a command"], "This needs the run permission.");

  await expect(card(operator, "Latest jobs").getByRole("row")).toHaveText([/^Job/, /^echo fine/]);
  await expect(tile(operator, "Offline hosts")).toHaveAccessibleName("Offline hosts 0 of 3 hosts");
  await expect(tile(operator, "Failed jobs")).toHaveAccessibleName(/^Failed jobs 0 /);
  await expect(tile(operator, "Waiting for a person")).toHaveAccessibleName(/^Waiting for a person 0 /);
  await expect(tile(operator, "Cluster problems")).toHaveAccessibleName("Cluster problems 0 all healthy");

  await tile(admin, "Failed jobs").click();
  await expect(admin.getByLabel("State")).toHaveValue("failed");
  await expect(admin.getByRole("row")).toHaveText([/^Job/, /^exit 3/]);
  await admin.goBack();
  await tile(admin, "Offline hosts").click();
  await expect(admin.getByText("1 host, 1 offline")).toBeVisible();
  await expect(hostLine(admin, "db-3")).toContainText("offline");
});

test("the keyboard alone finds a host and runs a command", async ({ operator: page }) => {
  const { keyboard } = page;
  const [palette, places] = [page.getByRole("combobox", { name: "Go to" }), page.getByRole("dialog").getByRole("option")];
  await page.reload();
  await expect(title(page)).toHaveText("Home");
  await keyboard.press("Tab");
  await expect(link(page, "Skip to the content")).toBeFocused();
  await keyboard.press("Enter");
  await expect(page.getByRole("main")).toBeFocused();

  await keyboard.press("Control+k");
  await expect(palette).toBeFocused();
  await keyboard.type("-2");
  await expect(places).toHaveText([/^web-2/]);
  await keyboard.press("Escape");
  await expect(palette).toBeHidden();

  await keyboard.press("Control+k");
  await expect(palette).toBeFocused();
  await keyboard.type("web-");
  await expect(places).toHaveText([/^web-1/, /^web-2/, /^web-3/]);
  await keyboard.press("ArrowDown");
  await keyboard.press("Enter");
  await expect(title(page)).toHaveText("web-2");

  await keyboard.press("Control+k");
  await expect(palette).toBeFocused();
  await keyboard.type("run\n");
  await expect(title(page)).toHaveText("Run");
  await expect(page.getByRole("main")).toBeFocused();
  await keyboard.press("Tab");
  await keyboard.type("web-1");
  await keyboard.press("Tab");
  await keyboard.press("Tab");
  await keyboard.type("echo typed");
  for (let stops = 0; stops < 3; stops++) await keyboard.press("Tab");
  await expect(button(page, "Review")).toBeFocused();

  await keyboard.press("Enter");
  await expect(button(page, "Back")).toBeFocused();
  await keyboard.press("Escape");
  await expect(button(page, "Review")).toBeFocused();
  await keyboard.press("Enter");
  await expect(button(page, "Back")).toBeFocused();
  await keyboard.press("Tab");
  await keyboard.press("Enter");
  await expect(page.getByRole("log", { name: "stdout of web-1" })).toHaveText("typed");
});

test("an open page outlives its scheduler, and no output is lost or doubled", async ({ page, drover }) => {
  await drover.startServer(await freePort(), []);
  await drover.enrol("web-1");
  await drover.online("web-1");
  const [outage, end, wrote] = [drover.gate("outage"), drover.gate("end"), drover.gate("wrote")];
  const command = `echo before; ${outage.command}; echo during; touch '${join(drover.folder, "wrote")}'; ${end.command}; echo after`;
  const { id } = await drover.startJob("web-1", command);
  await signInByLink(page, drover);
  await page.goto(`${drover.url}/jobs/${id}?host=web-1`);
  const [log, banner] = [page.getByRole("log", { name: "stdout of web-1" }), page.getByRole("alert")];
  await expect(log).toHaveText("before");
  let loads = 0;
  page.on("load", () => loads++);

  const restart = await drover.interrupt();
  await expect(banner).toContainText("Live updates have stopped");
  outage.open();
  await drover.shell(wrote.command).succeeded();
  await expect(log).toHaveText("before");

  restart();
  await expect(banner).toBeHidden();
  await expect(log).toHaveText("before\nduring");
  end.open();
  await expect(page.getByRole("status", { name: "State of the job" })).toContainText("succeeded");
  await expect(log).toHaveText("before\nduring\nafter");
  expect(loads).toBe(0);
});

test("HTML stays text, and cannot be a host's name or a label", async ({ page, drover }) => {
  const html = `<img class="injected" src="x" onerror="alert(1)"><b class="injected">&amp;</b>`;
  const expectAsText = async (shown = page.getByText(html).first()) => {
    await expect(shown).toContainText(html);
    await expect(page.locator(".injected")).toHaveCount(0);
  };
  await drover.startServer(await freePort(), []);
  await (await drover.enrol(html)).printed(/cannot be a host's name/);
  const bootId = join(drover.folder, "boot-id");
  writeFileSync(bootId, html);
  await drover.enrol("web-1", {}, ["--boot-id-file", bootId]);
  await drover.online("web-1");
  await signInByLink(page, drover);

  const policy = (await page.goto(`${drover.url}/hosts/web-1`))?.headers()["content-security-policy"];
  expect(policy).toContain("default-src 'self'");
  expect(policy).not.toMatch(/'unsafe-(inline|eval)'/);
  await expectAsText(card(page, "Facts that it reports"));
  await button(page, "Edit labels").click();
  await field(page.getByRole("dialog"), "Labels").fill("note=<b class=injected>x</b>");
  await button(page, "Save").click();
  await expect(page.getByRole("alert")).toContainText(`"<b class=injected>x</b>" cannot be a label's value`);
  await expectAsText();
  await button(page, "Back").click();

  await button(page, "Run").click();
  await page.getByLabel("Command").fill(`echo '${html}'; echo '${html}' >&2`);
  await button(page, "Review").click();
  await expectAsText(page.getByRole("dialog"));
  await button(page, "Run on 1 host").click();
  await expect(page.getByRole("status", { name: "State of the job" })).toContainText("succeeded");
  for (const stream of ["stdout", "stderr"]) await expectAsText(page.getByRole("log", { name: `${stream} of web-1` }));
  await link(page, "web-1: succeeded").click();
  await page.getByLabel("Search the log").fill(html);
  await expect(page.getByText("1 matching line")).toHaveCount(2);
  await expectAsText(page.getByRole("log", { name: "stdout of web-1" }));

  await page.goto(`${drover.url}/hosts/${encodeURIComponent(html)}`);
  await expect(page.getByRole("heading", { name: "Not found" })).toBeVisible();
  await expect(page.locator(".injected")).toHaveCount(0);
});
