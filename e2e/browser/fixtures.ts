import { test as base, expect, type Locator, type Page } from "@playwright/test";

import { Drover } from "./drover.js";

// The browser itself logs these, even when the page handles them.
const REFUSAL = /^Failed to load resource: the server responded with a status of 40[01349] /;
const BROKEN_CONNECTION = /^Failed to load resource: (net::ERR_|the server responded with a status of 503 )/;

export const PASSWORD = "correct horse battery staple";

/** Fails the test if the page throws, logs an error, breaks its CSP or asks for something outside. Then closes it. */
async function watched(page: Page, drover: Drover, use: (page: Page) => Promise<void>): Promise<void> {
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
    const [text, { url }] = [message.text(), message.location()];
    const isRefusal = REFUSAL.test(text) && url.includes("/api/");
    const isExpected = isRefusal || (drover.wasInterrupted && BROKEN_CONNECTION.test(text));
    if (message.type() === "error" && !isExpected) problems.push(`${url}: ${text}`);
  });
  await use(page);
  expect(problems, `problems in the pages of ${drover.url}`).toEqual([]);
  await page.close();
}

interface Fixtures {
  drover: Drover;
  demo: Drover;
  /** `page`, at the demo's Home as the user "admin". */
  admin: Page;
  /** A page with its own cookies, as the user "operator", who sees and runs on only web-1, web-2 and web-3. */
  operator: Page;
  /** A page with its own cookies, as the user "auditor". */
  auditor: Page;
}

export const test = base.extend<Fixtures>({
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

  // It needs `drover` so that the page is closed before the scheduler is.
  page: ({ page, drover }, use) => watched(page, drover, use),

  admin: async ({ page, demo }, use) => {
    await signInByLink(page, demo);
    await use(page);
  },

  operator: async ({ browser, demo }, use) => {
    const page = await browser.newPage();
    await watched(page, demo, async () => {
      await signInWith(page, demo, "operator", { role: "operator", hosts: "role=web", run_as: ["*"] });
      await use(page);
    });
  },

  auditor: async ({ browser, demo }, use) => {
    const page = await browser.newPage();
    await watched(page, demo, async () => {
      await signInWith(page, demo, "auditor", { role: "auditor" });
      await use(page);
    });
  },
});

/** Makes a user with this grant, and opens Home as that user. */
export async function signInWith(page: Page, drover: Drover, name: string, grant: object): Promise<void> {
  await drover.api("POST", "/users", { name, password: PASSWORD });
  await drover.api("POST", "/grants", { user: name, ...grant });
  await page.goto(drover.url);
  await submitPassword(page, name, PASSWORD);
  await expectSignedIn(page, name);
}

export async function submitPassword(page: Page, name: string, password: string): Promise<void> {
  await page.getByLabel("Name").fill(name);
  await page.getByLabel("Password").fill(password);
  await page.getByRole("button", { name: "Sign in" }).click();
}

export async function expectSignedIn(page: Page, name: string): Promise<void> {
  await expect(page.getByRole("banner").getByRole("link", { name, exact: true })).toBeVisible();
}

export async function signInByLink(page: Page, drover: Drover): Promise<void> {
  await page.goto(drover.link);
  await expectSignedIn(page, "admin");
}

export async function signOut(page: Page): Promise<void> {
  await page.getByRole("button", { name: "Sign out" }).click();
  await expect(page.getByRole("heading", { name: "Sign in to Drover" })).toBeVisible();
}

export const button = (within: Page | Locator, name: string) => within.getByRole("button", { name, exact: true });
export const link = (within: Page | Locator, name: string) => within.getByRole("link", { name, exact: true });
export const field = (within: Page | Locator, label: string) => within.getByLabel(label, { exact: true });
export const row = (page: Page, text: string) => page.getByRole("row").filter({ has: page.getByText(text, { exact: true }) });

/** The section under this heading. */
export const card = (page: Page, name: string) =>
  page.locator("section").filter({ has: page.getByRole("heading", { name, exact: true }) });

/** A row of the list of hosts. */
export const hostLine = (page: Page, name: string) =>
  page.getByRole("region", { name: "List of hosts" }).locator(".host-line").filter({ has: link(page, name) });

export async function fill(within: Page | Locator, values: Record<string, string>): Promise<void> {
  for (const [label, value] of Object.entries(values)) await field(within, label).fill(value);
}

/** Fills in the open dialog, and sees it accepted. */
export async function answer(page: Page, verb: string, values: Record<string, string> = {}): Promise<void> {
  const dialog = page.getByRole("dialog");
  await fill(dialog, values);
  await button(dialog, verb).click();
  await expect(button(dialog, verb)).toBeHidden();
}

/** Opens a dialog by its button, and answers it. */
export async function confirm(page: Page, opener: string, verb: string, values: Record<string, string> = {}): Promise<void> {
  await button(page, opener).first().click();
  await answer(page, verb, values);
}

export async function expectUnavailable(within: Page | Locator, names: string[], reason: string | RegExp): Promise<void> {
  for (const name of names) {
    // An empty list repeats its page's button.
    const control = button(within, name).first();
    await expect(control, name).toBeDisabled();
    await expect(control, name).toHaveAccessibleDescription(reason);
  }
}

/** What the button puts on the clipboard. */
export async function copied(page: Page, name: string): Promise<string> {
  await page.context().grantPermissions(["clipboard-read", "clipboard-write"]);
  await page.evaluate(() => navigator.clipboard.writeText(""));
  await button(page, name).click();
  const read = () => page.evaluate(() => navigator.clipboard.readText());
  await expect.poll(read).not.toBe("");
  return read();
}

export async function sessionCookie(page: Page) {
  return (await page.context().cookies()).find((cookie) => cookie.name === "drover_session");
}
