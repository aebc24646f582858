// Times the dashboard on the scheduler that `cargo xtask bench dashboard` has filled.

import { type Page, test } from "@playwright/test";

import { setting } from "../../e2e/browser/processes.js";

const given = (name: string): string => setting(`BENCH_${name}`, "what `cargo xtask bench dashboard` gives it");
const origin = new URL(given("LINK")).origin;

function row(what: string, figure: string): void {
  console.log(`  ${what.padEnd(52)} ${figure}`);
}

function spread(times: number[]): string {
  const sorted = times.toSorted((one, other) => one - other);
  const at = (share: number): string => (sorted[Math.floor((sorted.length - 1) * share)] ?? NaN).toFixed(0);
  return `median ${at(0.5)} ms, p95 ${at(0.95)} ms, longest ${at(1)} ms`;
}

/** The time since the navigation began, at the first frame after `selector` holds `text`. */
function shown(page: Page, selector: string, text: string): Promise<number> {
  return page.evaluate(
    async ([selector, text]) => {
      const frame = (): Promise<number> => new Promise(requestAnimationFrame);
      while (![...document.querySelectorAll(selector)].some((found) => found.textContent?.includes(text))) await frame();
      await frame();
      return performance.now();
    },
    [selector, text] as const,
  );
}

/** The gaps between frames, while each frame scrolls 60 px further. */
function scrolled(page: Page, selector: string): Promise<number[]> {
  return page.locator(selector).first().evaluate(async (element) => {
    const frames: number[] = [];
    for (let count = 0; count <= 300; count++) {
      const offset = (count * 60) % Math.max(element.scrollHeight, element.scrollWidth);
      element.scrollTo(offset % element.scrollWidth, offset % element.scrollHeight);
      frames.push(await new Promise(requestAnimationFrame));
    }
    return frames.slice(1).map((time, at) => time - (frames[at] ?? time));
  });
}

/** From the request that changes something to the frame that shows it. */
async function changes(page: Page, method: string, path: string, body: (mark: string) => object): Promise<number[]> {
  const times: number[] = [];
  for (let count = 0; count < 30; count++) {
    const mark = `mark-${Date.now()}`;
    const [began, seen] = [await page.evaluate(() => performance.now()), shown(page, "main", mark)];
    const headers = { authorization: `Bearer ${given("TOKEN")}`, "content-type": "application/json" };
    const response = await fetch(`${origin}/api/v1${path}`, { method, headers, body: JSON.stringify(body(mark)) });
    if (!response.ok) throw new Error(await response.text());
    times.push((await seen) - began);
    await page.waitForTimeout(100 + Math.random() * 400);
  }
  return times;
}

test("the dashboard", async ({ page, context }) => {
  await page.setViewportSize({ width: 1440, height: 900 });
  const [network, sizes] = [await context.newCDPSession(page), [] as number[]];
  await network.send("Network.enable");
  network.on("Network.loadingFinished", ({ encodedDataLength }) => sizes.push(encodedDataLength));
  await page.goto(given("LINK"));
  const first = await shown(page, "main .tile", "");
  await page.waitForTimeout(1000);
  const kib = sizes.reduce((sum, size) => sum + size, 0) / 1024;
  row("first load of Home, with headers and data", `${kib.toFixed(0)} KiB, ${first.toFixed(0)} ms`);
  await network.detach();

  const large = [
    ["10,000 hosts", "/hosts", ".scroller .host-line", "debian", ".scroller.hosts"],
    ["a job on 10,000 hosts", `/jobs/${given("JOB")}`, ".scroller .line", "openssl 3.0.15", ".scroller:has(.name-line)"],
    ["a graph of 500 steps", `/queues/${given("QUEUE")}`, ".node", "succeeded", ".graph-frame"],
    ["a log of 100,000 lines", `/jobs/${given("LOG")}?host=h1`, ".scroller .line", "100000", ".scroller.log"],
  ] as const;
  for (const [what, path, selector, text, scroller] of large) {
    const times: number[] = [];
    for (let count = 0; count < 10; count++) {
      await page.goto(origin + path, { waitUntil: "commit" });
      times.push(await shown(page, selector, text));
    }
    row(`${what}: opening the address`, spread(times));
    if (scroller.includes("name-line")) await page.getByRole("button", { name: "and 9894 more" }).click();
    row("  between frames while scrolling", spread(await scrolled(page, scroller)));
  }

  await page.goto(`${origin}/jobs`);
  await shown(page, "main", "versions");
  const job = (mark: string): object => ({ target: "h1", module: "shell", params: { command: `echo ${mark}` } });
  row("a new job shows in the list", spread(await changes(page, "POST", "/jobs", job)));
  await page.goto(`${origin}/hosts`);
  await shown(page, "main", "debian");
  const labelled = await changes(page, "PATCH", "/hosts/cache-00002", (mark) => ({ labels: { mark } }));
  row("a new label shows among 10,000 hosts", spread(labelled));
});
