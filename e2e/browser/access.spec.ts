// Governing the fleet: access, approvals, the audit log and the cluster.

import { text } from "node:stream/consumers";

import { expect, type Page } from "@playwright/test";

import type { Job } from "./drover.js";
import { answer, button, confirm, expectSignedIn, expectUnavailable, field, fill, link, PASSWORD, row, signOut, submitPassword, test } from "./fixtures.js";

const NEEDS_ACCESS = "This needs the manage_access permission.";

async function expectRefusal(page: Page, verb: string, values: Record<string, string>, why: string): Promise<void> {
  const dialog = page.getByRole("dialog");
  await fill(dialog, values);
  await button(dialog, verb).click();
  await expect(dialog.getByRole("alert")).toContainText(why);
}

test("a user gets rights through a group and a role, and a token that acts with them", async ({ demo, admin, operator, auditor }) => {
  for (const page of [admin, operator, auditor]) await link(page, "Access").click();
  await button(admin, "Add a user").click();
  await field(admin, "A service account").check();
  await answer(admin, "Add the user", { Name: "ci", Groups: "deployers, bots" });
  await expect(row(auditor, "ci")).toContainText(/active\s*service/);
  await expectUnavailable(row(auditor, "ci"), ["Edit"], NEEDS_ACCESS);
  await expect(operator.getByRole("heading", { name: "You may not see this" })).toBeVisible();
  await link(admin, "Groups").click();
  await expect(link(row(admin, "deployers"), "ci")).toBeVisible();

  await link(admin, "Roles").click();
  await expectUnavailable(row(admin, "viewer"), ["Remove"], "This role is built in.");
  await button(admin, "Add a role").click();
  for (const permission of ["view", "run"]) await field(admin, permission).check();
  await answer(admin, "Save the role", { Name: "shipper" });
  await button(row(admin, "shipper"), "Edit").click();
  await field(admin, "manage_hosts").check();
  await answer(admin, "Save the role");
  await expect(row(admin, "shipper")).toContainText(/view\s*run\s*manage_hosts/);
  await button(admin, "Add a role").click();
  await expectRefusal(admin, "Save the role", { Name: "shipper" }, "exists already");
  await answer(admin, "Back");

  await link(admin, "Grants").click();
  await button(admin, "Add a grant").click();
  await field(admin, "Role").selectOption("shipper");
  await answer(admin, "Add the grant", { "Or group": "deployers", Hosts: "role=db", "May run as": "deploy" });
  await expect(row(admin, "shipper")).toContainText(/group deployers.*role=db.*as: deploy/);
  await link(auditor, "ci").click();
  await expect(auditor.getByRole("heading", { name: "shipper, through the group deployers" })).toBeVisible();
  // A grant with limits manages nothing, whatever its role.
  await expect(auditor.getByText("See hosts and work, run work.", { exact: true })).toBeVisible();
  await expect(link(auditor, "2 hosts now")).toBeVisible();
  await expectUnavailable(auditor, ["Add a grant", "Remove"], NEEDS_ACCESS);
  await link(operator, "See your rights").click();
  await expect(link(operator, "3 hosts now")).toBeVisible();

  await link(admin, "Tokens").click();
  await confirm(admin, "Make a token", "Make the token", { "What it is for": "pipeline", "For the user": "ci", "Only on these hosts": "db-2" });
  const token = await admin.getByRole("dialog", { name: "Your new token" }).getByText(/^drv_/).innerText();
  await answer(admin, "Close");
  const hosts = () => fetch(`${demo.url}/api/v1/hosts`, { headers: { authorization: `Bearer ${token}` } });
  expect(await (await hosts()).json()).toMatchObject({ items: [{ name: "db-2" }] });
  await expect(row(auditor, "pipeline")).toContainText("narrowed hosts: db-2");
  await expectUnavailable(row(auditor, "pipeline"), ["Revoke"], NEEDS_ACCESS);
  await expectUnavailable(auditor, ["Make a token"], NEEDS_ACCESS);
  await button(row(admin, "pipeline"), "Revoke").click();
  await answer(admin, "Revoke the token");
  expect((await hosts()).status).toBe(401);

  await link(admin, "Grants").click();
  await button(row(admin, "shipper"), "Remove").click();
  await answer(admin, "Remove it");
  await expect(auditor.getByRole("heading", { name: "No grants" })).toBeVisible();
  await link(auditor.getByRole("main"), "Access").click();
  await link(admin, "Users").click();
  await button(row(admin, "operator"), "Edit").click();
  await field(admin, "Disabled").check();
  await answer(admin, "Save");
  await expect(operator.getByRole("heading", { name: "Sign in to Drover" })).toBeVisible();
  await button(row(admin, "ci"), "Remove").click();
  await answer(admin, "Remove it");
  await expect(row(auditor, "operator")).toContainText("disabled");
  await expect(row(auditor, "ci")).toBeHidden();
});

test("a rule holds work in the inbox until a second person decides", async ({ demo, admin, operator, auditor }) => {
  await admin.goto(`${demo.url}/access?tab=approval-rules`);
  await confirm(admin, "Add a rule", "Save the rule", { Name: "web", "On these hosts": "role=web", "On at least this many of them": "2" });
  await expect(row(admin, "web")).toContainText(/role=web\s*all but ping\s*2/);
  await button(admin, "Add a rule").click();
  await expectRefusal(admin, "Save the rule", { Name: "web" }, "exists already");
  await answer(admin, "Back");

  // The admin has held the first password, so it could not be the second person's.
  await link(operator, "operator").click();
  await confirm(operator, "Change password", "Change it", { "Current password": PASSWORD, "New password": `${PASSWORD} 2` });
  await signOut(operator);
  await submitPassword(operator, "operator", `${PASSWORD} 2`);
  await expectSignedIn(operator, "operator");

  for (const page of [admin, operator, auditor]) await link(page, "Approvals").click();
  await expect(operator.getByRole("heading", { name: "Nothing waits for a person" })).toBeVisible();
  const steps = [{ id: "all", target: "role=web", run: "echo restarted" }];
  for (const name of ["restart", "wipe"]) await demo.api("POST", "/queues", { name, steps, reason: "Ticket 7" });
  await demo.api("POST", "/crons", { name: "sweep", rule: "@yearly", job: { target: "role=web", module: "shell", params: { command: "true" } } });
  await demo.startJob("role=web", "uptime");
  await expect(operator.getByRole("row")).toHaveText([/Work/, /restart.*Ticket 7/, /wipe/, /sweep/, /uptime on 3 hosts/]);

  for (const page of [admin, operator, auditor]) await link(page, "restart").click();
  await expectUnavailable(admin, ["Approve"], "Nobody approves their own work.");
  await expectUnavailable(auditor, ["Approve", "Reject"], /approve permission/);
  await button(operator, "Approve").click();
  await expect(operator.getByRole("dialog")).toContainText(/web-1.*web-3.*Ticket 7.*echo restarted/s);
  await answer(operator, "Approve the queue");
  await expect(auditor.getByRole("status", { name: "State of the queue" })).toContainText("succeeded");
  await expect(auditor.getByText("Approved by operator")).toBeVisible();

  await auditor.goBack();
  for (const [name, decision, verb] of [["wipe", "Reject", "Reject the queue"], ["sweep", "Approve", "Approve the cron"]] as const) {
    await operator.goBack();
    await link(operator, name).click();
    await confirm(operator, decision, verb);
  }
  await expect(operator.getByRole("status", { name: "State of the cron" })).toContainText("active");
  await expect(auditor.getByRole("row")).toHaveText([/Work/, /uptime on 3 hosts/]);
});

test("an auditor searches, exports and verifies the log", async ({ demo, admin, operator, auditor }) => {
  const job = await demo.api<Job>("POST", "/jobs?wait=30", { target: "db-1", module: "shell", params: { command: "echo '<b>hi</b>'" } });
  await link(auditor, "Audit").click();
  await fill(auditor, { Action: "user.update", Actor: "admin" });
  await expect(auditor.getByRole("heading", { name: "Nothing matches" })).toBeVisible();
  await link(admin, "Access").click();
  await button(row(admin, "operator"), "Edit").click();
  await answer(admin, "Save", { Groups: "night", Reason: "On call & <new>" });
  await link(auditor, "user.update").click();
  await expect(auditor.getByRole("row", { name: "(changed)" }).getByRole("cell")).toHaveText([/^groups/, "[]", '["night"]']);
  await expect(auditor.getByText("On call & <new>")).toBeVisible();
  await auditor.goBack();
  await expect(field(auditor, "Action")).toHaveValue("user.update");

  await fill(auditor, { Action: "execution", Actor: "", Host: "db-1" });
  await field(auditor, "Outcome").selectOption("succeeded");
  await expect(auditor).toHaveURL(/outcome=succeeded/);
  await auditor.reload();
  await expect(auditor.getByRole("row")).toHaveText([/Action/, /execution\.end.*db-1.*<b>hi<\/b>/]);
  for (const [name, lines] of [["Export JSONL", 2], ["Export CSV", 3]] as const) {
    const [download] = await Promise.all([auditor.waitForEvent("download"), link(auditor, name).click()]);
    const exported = (await text(await download.createReadStream())).trim().split("\n");
    expect(exported).toHaveLength(lines);
    expect(exported.slice(-2)).toEqual([expect.stringContaining(job.id), expect.stringContaining("seal")]);
  }
  await expect(auditor.getByText("Not verified yet")).toBeVisible();
  await button(auditor, "Verify now").click();
  await expect(auditor.getByText("Chain verified")).toBeVisible();
  await link(auditor, "job").click();
  await expect(auditor).toHaveURL(`${demo.url}/jobs/${job.id}`);

  await link(admin, "Audit").click();
  await expect(admin.getByText("Checked by auditor")).toBeVisible();
  await link(operator, "Audit").click();
  await expect(operator.getByRole("heading", { name: "You may not see this" })).toBeVisible();
  await expectUnavailable(operator, ["Export CSV"], "This needs the audit permission.");
});

test("a standalone scheduler shows its health, and only an admin sets retention", async ({ admin, operator, auditor }) => {
  for (const page of [admin, operator, auditor]) {
    await link(page, "Cluster").click();
    await expect(page.getByText("This scheduler is standalone.")).toBeVisible();
    await expect(row(page, "leader")).toContainText("ready");
    await expectUnavailable(page, ["Drain"], page === admin ? "It is the only scheduler." : /manage_settings/);
  }
  await expect(row(admin, "leader").getByRole("cell").nth(2)).toHaveText("5");
  await button(admin, "Edit").click();
  await expectRefusal(admin, "Save, and delete what is older", { "Jobs and output": "45" }, "Give a unit");
  await answer(admin, "Save, and delete what is older", { "Jobs and output": "45d" });
  await expect(auditor.getByRole("definition")).toHaveText(["45d", "for ever"]);
  await expectUnavailable(auditor, ["Edit"], /manage_settings/);
});
