// Releases, rollouts and the line that installs an agent.

import { expect } from "@playwright/test";

import { answer, button, card, confirm, expectUnavailable, link, row, test } from "./fixtures.js";
import { binaries } from "./processes.js";

const NEXT = "99.0.0-next";

test("a rollout's progress and the versions across the fleet show as they change", async ({ demo, admin, auditor }) => {
  for (const page of [admin, auditor]) await link(page, "Releases").click();
  await expect(admin.getByRole("heading", { name: "No releases yet" })).toBeVisible();
  await demo.publishAgent("broken", "/bin/false");
  await demo.publishAgent(NEXT, `${binaries()}/next/drover-agent`);
  const published = (version: string) => card(admin, "Published").getByRole("row").filter({ hasText: version });
  await expectUnavailable(card(auditor, "Published").getByRole("row").filter({ hasText: NEXT }), ["Roll out", "Keep at this"], /permission/);

  await button(published("broken"), "Roll out").click();
  await answer(admin, "Update them");
  await expect(card(auditor, "Rollouts to agents")).toContainText(/1\s*failed.*skipped/);

  await button(published(NEXT), "Keep at this").click();
  await answer(admin, "Keep them at it", { Target: "web-1" });
  await expect(card(auditor, "Desired version")).toContainText(NEXT);
  await expect(card(auditor, "Versions in use").getByRole("row").filter({ hasText: NEXT })).toContainText("1 host, 1 online", { timeout: 60_000 });
  await expect(card(auditor, "Rollouts to agents").getByRole("row").filter({ hasText: NEXT })).toContainText(/1\s*succeeded/, { timeout: 60_000 });
  await confirm(admin, "Clear", "Clear it");
  await expect(card(auditor, "Desired version")).toBeHidden();
  await expect(row(admin, "Scheduler")).toBeVisible();
});

test("the dialog that enrols hosts gives a line that installs the agent", async ({ admin }) => {
  await link(admin, "Hosts").click();
  await button(admin, "Enrol hosts").first().click();
  await button(admin, "Make the command").click();
  await admin.getByText("To install it on Linux").click();
  await expect(admin.getByText(/install\/install\.sh.*sha256sum.* drj_/)).toBeVisible();
});
