// Every page, empty and full: accessible in both themes, and no wider than a phone.
// With SCREENSHOTS=folder, each is also saved there, light and dark, wide and narrow.

import { join } from "node:path";

import { AxeBuilder } from "@axe-core/playwright";
import { expect, type Page, type Request } from "@playwright/test";

import { signInByLink, test } from "./fixtures.js";
import { freePort } from "./processes.js";
import { fill } from "./sample.js";

const WIDE = { width: 1360, height: 860 };
const NARROW = { width: 390, height: 844 };
const STREAM = /\/(events|output)(\?|$)/;

/** The pages that need no id, by the names of their screenshots. */
const PAGES = {
  home: "/",
  hosts: "/hosts",
  "join-tokens": "/hosts?tab=join-tokens",
  "host-settings": "/hosts?tab=settings",
  run: "/run",
  jobs: "/jobs",
  queues: "/queues",
  "saved-queues": "/queues?tab=saved",
  crons: "/crons",
  "crons-coming": "/crons?tab=coming-24-hours",
  approvals: "/approvals",
  modules: "/modules",
  secrets: "/secrets",
  webhooks: "/webhooks",
  releases: "/releases",
  users: "/access",
  groups: "/access?tab=groups",
  roles: "/access?tab=roles",
  grants: "/access?tab=grants",
  tokens: "/access?tab=tokens",
  "approval-rules": "/access?tab=approval-rules",
  audit: "/audit",
  cluster: "/cluster",
};

/** Its checks are soft, so that one run lists the faults of all pages. */
class Tour {
  private readonly pending = new Set<Request>();

  constructor(
    private readonly page: Page,
    private readonly url: string,
    private readonly prefix: string,
  ) {
    page.on("request", (request) => STREAM.test(request.url()) || this.pending.add(request));
    page.on("requestfinished", (request) => this.pending.delete(request));
    page.on("requestfailed", (request) => this.pending.delete(request));
  }

  async visit(pages: Record<string, string>): Promise<void> {
    for (const [name, path] of Object.entries(pages)) {
      this.pending.clear();
      await this.page.goto(this.url + path);
      await this.check(name);
    }
  }

  async check(name: string): Promise<void> {
    await test.step(name, async () => {
      await expect.poll(() => this.isSettled(), { message: `${name} has loaded`, intervals: [20] }).toBe(true);
      await this.page.emulateMedia({ colorScheme: "light" });
      expect.soft(await this.violations(this.axe()), `${name}, light`).toEqual([]);
      await this.page.emulateMedia({ colorScheme: "dark" });
      const ofColour = this.axe().withRules(["color-contrast", "link-in-text-block"]);
      expect.soft(await this.violations(ofColour), `${name}, dark`).toEqual([]);
      await this.save(`${name}-wide`);

      await this.page.setViewportSize(NARROW);
      const width = await this.page.evaluate(() => document.documentElement.scrollWidth);
      expect.soft(width, `the width of ${name} on a phone`).toBeLessThanOrEqual(NARROW.width);
      await this.save(`${name}-narrow`);
      await this.page.setViewportSize(WIDE);
    });
  }

  private async isSettled(): Promise<boolean> {
    const wasQuiet = this.pending.size === 0;
    const isDrawn = await this.page.evaluate(async () => {
      await new Promise(requestAnimationFrame);
      return document.querySelector("main :is(h1, h2)") !== null && document.querySelector(".loading") === null;
    });
    return wasQuiet && isDrawn && this.pending.size === 0;
  }

  /** The legacy mode saves opening a page for each run, and lacks only frames, of which there are none. */
  private axe(): AxeBuilder {
    return new AxeBuilder({ page: this.page }).setLegacyMode().options({ resultTypes: ["violations"] });
  }

  private async violations(axe: AxeBuilder): Promise<string[]> {
    return (await axe.analyze()).violations
      .filter(({ impact }) => impact === "serious" || impact === "critical")
      .flatMap(({ id, nodes }) => nodes.slice(0, 3).map((node) => `${id}: ${node.html} ${node.failureSummary}`));
  }

  private async save(name: string): Promise<void> {
    const folder = process.env.SCREENSHOTS;
    if (!folder) return;
    const fullPage = !(await this.page.getByRole("dialog").isVisible());
    for (const colorScheme of ["dark", "light"] as const) {
      await this.page.emulateMedia({ colorScheme });
      await this.page.screenshot({ path: join(folder, `${this.prefix}-${name}-${colorScheme}.png`), fullPage });
    }
  }
}

test.describe.configure({ timeout: 600_000 });
// A spinner would keep the browser busy.
test.use({ viewport: WIDE, contextOptions: { reducedMotion: "reduce" } });

test("every page of a new scheduler is accessible and fits a phone", async ({ page, drover }) => {
  await drover.startServer(await freePort(), []);
  const tour = new Tour(page, drover.url, "empty");
  await tour.visit({ "sign-in": "/" });
  await signInByLink(page, drover);
  await tour.visit({
    ...PAGES,
    "new-queue": "/queues/new",
    "new-cron": "/crons/new",
    "import-crons": "/crons?tab=import",
    account: "/account",
    "not-found": "/nowhere",
  });

  await page.setViewportSize(NARROW);
  await page.getByRole("button", { name: "Menu" }).click();
  await expect(page.getByRole("navigation", { name: "Pages" })).toBeVisible();
  await page.setViewportSize(WIDE);
  await tour.check("menu");
});

test("every page of a busy scheduler is accessible and fits a phone", async ({ page, drover }) => {
  await drover.startServer(await freePort(), []);
  const ids = await fill(drover);
  const tour = new Tour(page, drover.url, "full");
  await signInByLink(page, drover);
  await tour.visit({
    ...PAGES,
    "no-matches": "/hosts?target=mail-*",
    host: "/hosts/db-1",
    "host-history": "/hosts/db-1?tab=history",
    "host-crons": "/hosts/db-1?tab=crons",
    "host-crontabs": "/hosts/db-1?tab=crontabs",
    job: `/jobs/${ids.failedJob}`,
    "job-running": `/jobs/${ids.runningJob}`,
    "job-held": `/jobs/${ids.heldJob}`,
    "job-log": `/jobs/${ids.longJob}?host=ci-1&line=110`,
    queue: `/queues/${ids.queue}`,
    "queue-timeline": `/queues/${ids.queue}?tab=timeline`,
    "queue-history": `/queues/${ids.queue}?tab=history`,
    "queue-file": `/queues/${ids.queue}?tab=file`,
    "queue-waiting": `/queues/${ids.waitingQueue}`,
    "queue-editor": "/queues/saved/deploy-shop",
    cron: `/crons/${ids.cron}`,
    "cron-hosts": `/crons/${ids.cron}?tab=hosts`,
    "cron-editor": `/crons/${ids.cron}/edit`,
    module: "/modules/latency",
    "module-versions": "/modules/latency?tab=versions",
    "module-records": "/modules/latency?tab=records",
    deliveries: `/webhooks/${ids.webhook}`,
    user: "/access/users/deployer",
    "audit-entry": `/audit/${ids.entry}`,
    run: `/run?from=${ids.runningJob}`,
  });

  await page.goto(`${drover.url}/run?from=${ids.heldJob}`);
  await page.getByRole("button", { name: "Review" }).click();
  await expect(page.getByRole("dialog")).toBeVisible();
  await tour.check("confirmation");
  await page.keyboard.press("Escape");
  await page.keyboard.press("Control+k");
  await page.getByRole("combobox", { name: "Go to" }).fill("web");
  await tour.check("palette");
});
