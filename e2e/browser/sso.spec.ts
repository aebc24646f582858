import { expect, type Page } from "@playwright/test";

import type { Drover, List } from "./drover.js";
import { test as base, expectSignedIn, hostLine, link, sessionCookie, signOut } from "./fixtures.js";
import { freePort } from "./processes.js";
import { CLIENT, type IdentityProvider, SCOPES, startProvider } from "./provider.js";

const CALLBACK = "/api/v1/sso/callback";

const test = base.extend<{ provider: IdentityProvider }>({
  provider: [
    async ({ drover }, use) => {
      const port = await freePort();
      const provider = await startProvider(`http://127.0.0.1:${port}${CALLBACK}`);
      provider.accounts.set("id-ada", { preferred_username: "ada", groups: ["ops"] });
      await drover.startServer(port, [
        `--oidc-issuer=${provider.issuer}`,
        `--oidc-client-id=${CLIENT.id}`,
        `--oidc-client-secret=${CLIENT.secret}`,
        `--oidc-scopes=${SCOPES}`,
      ]);
      await drover.api("POST", "/grants", { group: "ops", role: "viewer" });
      await use(provider);
      await provider.stop();
    },
    { auto: true },
  ],
});

async function goToProvider(page: Page, drover: Drover): Promise<void> {
  await page.context().clearCookies();
  await page.goto(drover.url);
  await page.getByRole("link", { name: "Sign in with single sign-on" }).click();
  await page.waitForURL("**/interaction/*");
}

/** Returns Drover's answer to the provider's redirect. */
async function signIn(page: Page, drover: Drover, account: string) {
  await goToProvider(page, drover);
  await page.getByLabel("Account").fill(account);
  const callback = page.waitForResponse((response) => new URL(response.url()).pathname === CALLBACK);
  await page.getByRole("button", { name: "Continue" }).click();
  return callback;
}

/** Signs in at the provider, and returns the redirect to Drover without following it. */
async function pendingCallback(page: Page, drover: Drover): Promise<URL> {
  await goToProvider(page, drover);
  const login = await page.request.post(page.url(), { form: { account: "id-ada" }, maxRedirects: 0 });
  const resumed = await page.request.get(login.headers().location, { maxRedirects: 0 });
  return new URL(resumed.headers().location);
}

const me = async (page: Page, drover: Drover): Promise<unknown> => (await page.request.get(`${drover.url}/api/v1/me`)).json();

test("a group's grant reaches its member, and the sign-in is audited", async ({ page, drover, provider }) => {
  await drover.enrol("web-1");
  await signIn(page, drover, "id-ada");
  await expectSignedIn(page, "ada");
  await link(page, "Hosts").click();
  await expect(hostLine(page, "web-1")).toBeVisible();
  expect(await me(page, drover)).toMatchObject({ user: { kind: "sso", groups: ["ops"] }, grants: [{ role: "viewer" }] });
  expect(await sessionCookie(page)).toMatchObject({ httpOnly: true, sameSite: "Strict" });

  expect(await drover.api("GET", "/audit?action=session.sign_in")).toMatchObject({
    items: [{ actor: "ada", outcome: "ok", details: { method: "sso", subject: `${provider.issuer} id-ada` } }],
  });
});

test("a user in no granted group gets nothing", async ({ page, drover, provider }) => {
  provider.accounts.set("id-bob", { preferred_username: "bob", groups: ["sales"] });
  await signIn(page, drover, "id-bob");
  await expectSignedIn(page, "bob");
  expect(await me(page, drover)).toMatchObject({ user: { groups: ["sales"] }, grants: [] });
  await expect(page.getByRole("heading", { name: "You may not see this" })).toBeVisible();
  for (const path of ["hosts", "jobs", "audit"]) {
    expect((await page.request.get(`${drover.url}/api/v1/${path}`)).status(), path).toBe(403);
  }
});

test("groups are refreshed at the next sign-in", async ({ page, drover, provider }) => {
  await drover.api("POST", "/grants", { group: "security", role: "auditor" });
  await signIn(page, drover, "id-ada");
  await expectSignedIn(page, "ada");
  expect(await me(page, drover)).toMatchObject({ grants: [{ role: "viewer" }] });
  await signOut(page);

  provider.accounts.set("id-ada", { preferred_username: "ada", groups: ["security"] });
  await signIn(page, drover, "id-ada");
  await expectSignedIn(page, "ada");
  expect(await me(page, drover)).toMatchObject({ user: { groups: ["security"] }, grants: [{ role: "auditor" }] });
});

test("a local user's name is refused", async ({ page, drover, provider }) => {
  provider.accounts.set("id-other", { preferred_username: "admin", groups: ["ops"] });
  expect((await signIn(page, drover, "id-other")).status()).toBe(401);
  await expect(page.locator("body")).toContainText("the name admin belongs to another user");
  expect(await sessionCookie(page)).toBeUndefined();
  expect((await drover.api<List<unknown>>("GET", "/users")).items).toMatchObject([{ name: "admin", groups: [] }]);
});

test("a callback with the wrong state is refused", async ({ page, drover }) => {
  const callback = await pendingCallback(page, drover);
  const wrong = new URL(callback);
  wrong.searchParams.set("state", "another");
  expect((await page.goto(wrong.href))?.status()).toBe(401);
  expect(await sessionCookie(page)).toBeUndefined();

  // So the state was all that was wrong.
  await page.goto(callback.href);
  await expectSignedIn(page, "ada");
});

test("a callback with no attempt cookie is refused", async ({ page, drover }) => {
  const callback = await pendingCallback(page, drover);
  const cookies = await page.context().cookies();
  await page.context().clearCookies({ name: "drover_sso" });
  expect((await page.goto(callback.href))?.status()).toBe(401);
  expect(await sessionCookie(page)).toBeUndefined();

  // So the cookie was all that was missing.
  await page.context().addCookies(cookies);
  await page.goto(callback.href);
  await expectSignedIn(page, "ada");
});
