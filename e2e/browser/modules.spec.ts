// What is set up once for the fleet: modules, secrets and webhooks.

import { execFileSync } from "node:child_process";
import { createHmac } from "node:crypto";
import { once } from "node:events";
import { mkdtempSync, writeFileSync } from "node:fs";
import { createServer, type IncomingHttpHeaders } from "node:http";
import type { AddressInfo } from "node:net";
import { join } from "node:path";
import { text } from "node:stream/consumers";

import { expect, type Page } from "@playwright/test";

import type { Drover, Job } from "./drover.js";
import { answer, button, confirm, expectUnavailable, field, fill, link, row, test } from "./fixtures.js";

/** A package whose Processor records what its Worker prints. */
function diskModule(drover: Drover, version: string): Buffer {
  const folder = mkdtempSync(join(drover.folder, "module-"));
  const files = {
    "module.toml": `name = "disk"\nversion = "${version}"\nlanguage = "shell"\n[params.free]\ntype = "integer"\ndefault = 40\n`,
    "worker.sh": `printf '{"free":%s,"inodes":7,"note":"<b>${version}</b>"}' "$DROVER_PARAM_FREE"`,
    "processor.sh": `printf '{"record":%s}\\n' "$(cat)"`,
  };
  for (const [name, content] of Object.entries(files)) writeFileSync(join(folder, name), content);
  return execFileSync("tar", ["-cz", ...Object.keys(files)], { cwd: folder });
}

async function choosePackage(page: Page, buffer: Buffer): Promise<void> {
  await field(page, "Package").setInputFiles({ name: "disk.tar.gz", mimeType: "application/gzip", buffer });
  await expect(page.getByText(`Uploaded ${buffer.length} bytes.`)).toBeVisible();
}

test("a module is uploaded and activated, and its records are a table and a chart", async ({ demo, admin, operator, auditor }) => {
  for (const page of [admin, operator, auditor]) await link(page, "Modules").click();
  await button(admin, "Upload a module").first().click();
  await button(admin, "Publish").click();
  await expect(admin.getByRole("alert")).toContainText("Choose a package");
  await choosePackage(admin, Buffer.from("no archive"));
  await button(admin, "Publish").click();
  await expect(admin.getByRole("alert")).toContainText(/gzip|tar|unpack/);
  await choosePackage(admin, diskModule(demo, "1.0"));
  await answer(admin, "Publish");
  await expect(row(admin, "free")).toContainText(/integer\s*40/);

  await admin.goBack();
  await button(admin, "Upload a module").click();
  await choosePackage(admin, diskModule(demo, "2.0"));
  await field(admin, "Make it the active version").uncheck();
  await answer(admin, "Publish");
  await link(admin, "Versions").click();
  await expectUnavailable(row(admin, "1.0"), ["Activate"], "It is the active version.");
  for (const page of [operator, auditor]) {
    await expectUnavailable(page, ["Upload a module"], /publish permission/);
    await link(page, "disk").click();
    await link(page, "Versions").click();
    await expectUnavailable(row(page, "2.0"), ["Activate"], /publish permission/);
    await link(page, "Records").click();
    await expect(page.getByRole("heading", { name: "No records yet" })).toBeVisible();
  }
  await expectUnavailable(auditor, ["Run"], /run permission/);

  await button(row(admin, "2.0"), "Activate").click();
  await answer(admin, "Activate this version", { "Only on trial on": "db-1" });
  await expect(row(admin, "2.0")).toContainText("on trial");
  await demo.api("POST", "/jobs?wait=30", { target: "web-1,db-1", module: "disk" });
  await expect(row(auditor, "db-1")).toContainText("<b>2.0</b>");
  await expect(row(operator, "web-1")).toContainText("<b>1.0</b>");
  await expect(row(operator, "db-1")).toBeHidden();
  await button(row(admin, "2.0"), "Activate").click();
  await answer(admin, "Activate this version");
  await expect(operator.getByText("version 2.0")).toBeVisible();
  await demo.api("POST", "/jobs", { target: "web-1", module: "disk", params: { free: "55" } });
  await expect(auditor.getByRole("columnheader")).toHaveText(["When", "Host", "free", "inodes", "note"]);
  await expect(auditor.getByRole("img", { name: "free over time, from 0 to 55" })).toBeVisible();
  await link(auditor, "inodes").click();
  await expect(auditor.getByRole("img", { name: "inodes over time, from 0 to 7" })).toBeVisible();
  await field(auditor, "Host").pressSequentially("web-1");
  await expect(auditor.getByRole("row")).toHaveText([/When/, /web-1\s*55/, /web-1\s*40/]);
  await row(auditor, "55").getByRole("link").first().click();
  await expect(auditor.getByRole("log")).toContainText('"free":55');

  await confirm(admin, "Deactivate", "Deactivate the module");
  await expectUnavailable(operator, ["Run"], "No version is active.");
});

test("a secret is added, replaced and removed, and its value is never shown", async ({ demo, admin, operator, auditor }) => {
  for (const page of [admin, operator, auditor]) await link(page, "Secrets").click();
  await confirm(admin, "Add a secret", "Save the secret", { Name: "prod-db", Value: "first-value", "Hosts that may have it": "role=db" });
  await expect(row(admin, "prod-db")).toContainText("role=db");
  await button(admin, "Add a secret").click();
  await fill(admin, { Name: "prod-db", Value: "other-value", "Hosts that may have it": "*" });
  await button(admin, "Save the secret").click();
  await expect(admin.getByRole("alert")).toContainText("exists already");
  await answer(admin, "Back");
  await button(row(admin, "prod-db"), "Replace").click();
  await expect(field(admin, "Value")).toBeEmpty();
  await answer(admin, "Save the secret", { Value: "second-value" });
  await expect(row(auditor, "prod-db")).toContainText("role=db");
  await expectUnavailable(auditor, ["Add a secret", "Replace", "Remove"], /manage_secrets/);
  await expectUnavailable(operator, ["Add a secret"], /manage_secrets/);
  await expect(row(operator, "prod-db")).toBeHidden();

  const params = { command: 'echo "it is $PW, of ${#PW} letters"' };
  const job = await demo.api<Job>("POST", "/jobs", { target: "db-1", module: "shell", params, secrets: { PW: "prod-db" } });
  await auditor.goto(`${demo.url}/jobs/${job.id}`);
  await expect(auditor.getByRole("log")).toContainText("of 12 letters");
  await expect(auditor.getByRole("main")).not.toContainText("second-value");

  await confirm(admin, "Remove", "Remove the secret");
  await expect(admin.getByRole("heading", { name: "No secrets yet" })).toBeVisible();
});

test("a webhook's deliveries are signed with the secret that was shown, and listed live", async ({ demo, admin, operator, auditor }) => {
  const received: { headers: IncomingHttpHeaders; body: string }[] = [];
  const receiver = createServer((request, response) => {
    void text(request).then((body) => {
      received.push({ headers: request.headers, body });
      response.writeHead(received.length === 1 ? 204 : 500, { connection: "close" }).end();
    });
  });
  await once(receiver.listen(0, "127.0.0.1"), "listening");
  try {
    const origin = `http://127.0.0.1:${(receiver.address() as AddressInfo).port}`;
    for (const page of [admin, operator, auditor]) await link(page, "Webhooks").click();
    await button(admin, "Add a webhook").first().click();
    await field(admin, "host offline").uncheck();
    await answer(admin, "Add the webhook", { URL: `${origin}/hook` });
    const secret = await admin.getByRole("dialog", { name: "Its signing secret" }).getByText(/^whsec_/).innerText();
    await answer(admin, "Close");
    await expect(row(admin, origin)).toContainText("job_failed");
    await expect(row(admin, origin)).not.toContainText("host_offline");
    for (const page of [operator, auditor]) await expectUnavailable(page, ["Add a webhook"], /manage_settings/);
    await expect(operator.getByRole("heading", { name: "You may not see this" })).toBeVisible();

    await link(admin, origin).click();
    await expect(admin.getByRole("heading", { name: "Nothing has been sent" })).toBeVisible();
    await demo.startJob("web-1", "false");
    await expect(row(admin, "job_failed")).toContainText("delivered");
    const { headers, body } = received[0] ?? { headers: {}, body: "" };
    const signed = [headers["webhook-id"], headers["webhook-timestamp"], body].join(".");
    const key = Buffer.from(secret.replace("whsec_", ""), "base64");
    expect(headers["webhook-signature"]).toBe(`v1,${createHmac("sha256", key).update(signed).digest("base64")}`);
    await demo.startJob("web-1", "false");
    await expect(row(admin, "job_failed").first().getByRole("cell").last()).toContainText("500");

    await admin.goBack();
    await confirm(admin, "Remove", "Remove the webhook");
    await expect(admin.getByRole("heading", { name: "No webhooks yet" })).toBeVisible();
  } finally {
    receiver.close();
  }
});
