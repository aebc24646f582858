import { test as base, expect, type Page } from "@playwright/test";

import { Drover } from "./drover.js";

const EXPECTED_REFUSAL = /^Failed to load resource: the server responded with a status of 40[013] /;

export const test = base.extend<{ drover: Drover; demo: Drover }>({
  // Not yet started. Each test has its own, so none depends on another.
  drover: async ({}, use, info) => {
    const drover = new Drover();
    await use(drover);
    await drover.stop();
    if (info.status !== info.expectedStatus) await info.attach("log", { body: drover.log });
    expect(drover.log).not.toContain("panicked");
  },

  demo: async ({ drover }, use) => {
    await drover.startDemo();
    await use(drover);
  },

  // Fails any test in which a page throws, logs an error, breaks its CSP or asks for something outside.
  // It needs `drover` so that the page is closed before the scheduler is.
  page: async ({ page, drover }, use) => {
    const problems: string[] = [];
    await page.route(
      (url) => url.protocol.startsWith("http") && url.hostname !== "127.0.0.1",
      (route) => {
        problems.push(`outside request: ${route.request().url()}`);
        return route.abort();
      },
    );
    await page.addInitScript(() => {
      addEventListener("securitypolicyviolation", (event) => {
        console.error(`CSP: ${event.violatedDirective} refused ${event.blockedURI}`);
      });
    });
    page.on("pageerror", (error) => problems.push(`page error: ${error.message}`));
    page.on("console", (message) => {
      if (message.type() === "error" && !EXPECTED_REFUSAL.test(message.text())) {
        problems.push(`${message.location().url}: ${message.text()}`);
      }
    });
    await use(page);
    expect(problems, `problems in the pages of ${drover.url}`).toEqual([]);
    await page.close();
  },
});

export async function expectSignedIn(page: Page, name: string): Promise<void> {
  await expect(page.getByRole("banner").getByText(name, { exact: true })).toBeVisible();
}

export async function signInByLink(page: Page, drover: Drover): Promise<void> {
  await page.goto(drover.link);
  await expectSignedIn(page, "admin");
}

export async function signOut(page: Page): Promise<void> {
  await page.getByRole("button", { name: "Sign out" }).click();
  await expect(page.getByRole("heading", { name: "Sign in to Drover" })).toBeVisible();
}

export async function sessionCookie(page: Page) {
  return (await page.context().cookies()).find((cookie) => cookie.name === "drover_session");
}
