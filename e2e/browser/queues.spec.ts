import { writeFileSync } from "node:fs";
import { join } from "node:path";

import { expect, type Page } from "@playwright/test";

import type { Job } from "./drover.js";
import { answer, button, confirm, expectUnavailable, field, link, row, test } from "./fixtures.js";

const NEEDS_RUN = "This needs the run permission.";

const graph = (page: Page) => page.getByRole("group", { name: "Graph of steps" });
const step = (page: Page, id: string) => graph(page).getByTitle(id, { exact: true });
const state = (page: Page) => page.getByRole("status", { name: "State of the queue" });
const output = (page: Page, host: string) => page.getByRole("log", { name: `stdout of ${host}` });

const RELEASE = `name: release
params:
  version: {description: The release to ship}
steps:
  - {id: build, target: web-1, run: 'echo "<b>$DROVER_PARAM_VERSION</b>"'}
  - {id: ship, target: role=web, run: echo shipped, needs: [build], batch: "1,2"}
`;

test("a queue is checked as it is typed, saved in versions, and run by an operator", async ({ demo, admin, operator, auditor }) => {
  const [file, verdict] = [field(admin, "Queue file"), admin.getByRole("status", { name: "Check of the file" })];
  await link(admin, "Queues").click();
  await expect(admin.getByRole("heading", { name: "No queue has run yet" })).toBeVisible();
  await button(admin, "New queue").first().click();
  await expect(step(admin, "undo")).toContainText("on failure");
  await file.fill(RELEASE);
  await expect(graph(admin).locator(".node")).toHaveText([/^build/, /^ship/]);

  await file.fill(RELEASE.replace("[build]", "[biuld]"));
  await expect(verdict).toContainText(/line 6.*biuld/i);
  await expect(file).toHaveAttribute("aria-invalid", "true");
  await expect(admin.locator(".flaw")).toBeVisible();
  await expect(step(admin, "ship")).toBeVisible();
  await expectUnavailable(admin, ["Save", "Run"], "The file has an error.");

  await file.fill(RELEASE);
  await expect(verdict).toContainText("No errors");
  await expect(admin.locator(".flaw")).toBeHidden();
  await confirm(admin, "Save", "Save the queue");
  await expect(admin.getByText("Version 1, saved by admin")).toBeVisible();
  await file.fill((await file.inputValue()).replace("echo shipped", "echo delivered"));
  await confirm(admin, "Save", "Save the queue");
  await expect(admin.getByText("Version 2, saved by admin")).toBeVisible();

  await auditor.goto(`${demo.url}/queues/saved/release`);
  await expect(step(auditor, "ship")).toContainText("echo delivered");
  await expectUnavailable(auditor, ["Run"], NEEDS_RUN);
  await expect(auditor.getByRole("status", { name: "Check of the file" })).toContainText("Not checked");
  await link(auditor, "the version before").click();
  await expect(field(auditor, "Queue file")).toHaveValue(/echo shipped/);
  await auditor.goBack();
  await expect(field(auditor, "Queue file")).toHaveValue(/echo delivered/);

  await link(operator, "Queues").click();
  await link(operator, "Saved").click();
  await link(operator, "release").click();
  await expectUnavailable(operator, ["Save", "Remove"], /manage_queues/);
  await button(operator, "Run").click();
  const dialog = operator.getByRole("dialog", { name: "Run 2 steps of release?" });
  await expect(dialog).toContainText(/3 hosts: web-1.*ship: 1,2/);
  await button(dialog, "Run the queue").click();
  await expect(dialog.getByRole("alert")).toContainText("version");
  await answer(operator, "Run the queue", { version: "1.4" });
  await expect(state(operator)).toContainText("succeeded");
  await expect(link(operator, "release, version 2")).toBeVisible();
  await step(operator, "build").click();
  await expect(output(operator, "web-1")).toContainText("<b>1.4</b>");

  await link(operator, "File").click();
  await link(operator, "Open in the editor").click();
  await expect(field(operator, "Queue file")).toHaveValue(/echo delivered/);
  await field(operator, "Queue file").fill("steps: [{id: peek, target: db-1, run: id}]");
  await button(operator, "Run").click();
  await button(operator, "Run the queue").click();
  await expect(operator.getByRole("dialog").getByRole("alert")).toContainText("db-1");

  await confirm(admin, "Remove", "Remove the queue");
  await expect(admin.getByRole("heading", { name: "No queue has been saved" })).toBeVisible();
});

test("a run is followed live, stopped, resumed and confirmed, and compared with the one before", async ({ demo, operator, auditor }) => {
  const [gate, mended] = [demo.gate(), join(demo.folder, "mended")];
  const steps = [
    { id: "build", target: "web-1", run: `echo building; ${gate.command}` },
    { id: "ship", target: "role=web", needs: ["build"], run: `[ $DROVER_HOST != web-2 -o -e '${mended}' ] || { echo full; exit 3; }` },
    { id: "sign-off", needs: ["ship"], confirm: true },
  ];
  const start = () => demo.api<Job>("POST", "/queues", { name: "deploy", steps });
  await link(operator, "Queues").click();
  await demo.api("POST", "/queues", { name: "vacuum", steps: [{ id: "all", target: "db-1", run: "true" }] });
  const first = await start();
  await link(operator, "deploy").waitFor();
  await expect(link(operator, "vacuum")).toBeHidden();
  await link(operator, "deploy").click();
  await expect(step(operator, "ship")).toContainText("pending");
  await step(operator, "build").click();
  await expect(output(operator, "web-1")).toContainText("building");
  await expectUnavailable(operator, ["Resume"], /Only a paused, failed or cancelled/);
  await auditor.goto(operator.url());
  await expect(output(auditor, "web-1")).toContainText("building");
  await expectUnavailable(auditor, ["Stop", "Resume"], NEEDS_RUN);

  await button(operator, "Stop").click();
  await expect(operator.getByRole("dialog")).toContainText("3 steps on up to 3 hosts");
  await answer(operator, "Stop the queue");
  await expect(state(auditor)).toContainText("cancelled");
  gate.open();
  await confirm(operator, "Resume", "Resume the queue");
  await expect(graph(auditor).getByRole("link")).toHaveText([/succeeded/, /failed/, /skipped/]);

  await auditor.goto(`${demo.url}/queues/${first.id}`);
  await expect(auditor.getByRole("heading", { name: "Step ship" })).toBeVisible();
  await expect(output(auditor, "web-2")).toContainText("full");
  await expect(auditor.getByText("exit 3", { exact: true })).toBeVisible();
  await expect(link(auditor, "web-3: succeeded")).toBeVisible();

  writeFileSync(mended, "");
  const second = await start();
  await auditor.goto(`${demo.url}/queues/${second.id}`);
  await link(operator, "Approvals").click();
  await link(row(operator, "deploy").filter({ hasText: "waiting" }), "deploy").click();
  await expectUnavailable(auditor, ["Confirm"], NEEDS_RUN);
  await link(auditor, "History").click();
  await confirm(operator, "Confirm", "Confirm the step");
  await expect(state(operator)).toContainText("succeeded");
  await expectUnavailable(operator, ["Stop"], "The queue has ended.");

  await link(operator, "Timeline").click();
  const timeline = operator.getByRole("region", { name: "Timeline of steps" });
  await expect(timeline.getByRole("link")).toHaveText(["build", "ship", "sign-off"]);
  const [build, ship] = await Promise.all([0, 1].map((at) => timeline.locator(".mark").nth(at).boundingBox()));
  expect(ship?.x).toBeGreaterThan(build?.x ?? Infinity);
  await link(timeline, "sign-off").click();
  await expect(operator.getByText(/^Confirmed by\s*operator$/)).toBeVisible();

  const grid = auditor.getByRole("region", { name: "Steps by recent runs" });
  await expect(grid.getByRole("link", { name: /^sign-off in/ }).last()).toHaveAccessibleName(/succeeded$/);
  await expect(grid.getByRole("link")).toHaveCount(6);
  await grid.getByRole("link", { name: /^ship in .*: failed$/ }).click();
  await expect(auditor).toHaveURL(`${demo.url}/queues/${first.id}?step=ship`);
  await expect(output(auditor, "web-2")).toContainText("full");
});

test("a queue with a lost step goes on once a person says what happened", async ({ demo, admin }) => {
  const steps = [
    { id: "dump", target: "db-1", run: `echo dumping; ${demo.gate().command}` },
    { id: "warn", target: "db-2", run: "true", needs: ["dump"], when: "failure" },
  ];
  const queue = await demo.api<Job>("POST", "/queues", { steps });
  await admin.goto(`${demo.url}/queues/${queue.id}?step=dump`);
  await expect(output(admin, "db-1")).toContainText("dumping");
  await demo.api("POST", "/hosts/db-1/revoke");
  await expect(state(admin)).toContainText("paused");
  await expect(step(admin, "dump")).toContainText("lost");
  await button(admin, "Resume").click();
  await button(admin, "Resume the queue").click();
  await expect(admin.getByRole("dialog").getByRole("alert")).toContainText("db-1");
  await field(admin, "Hosts whose result was lost").selectOption("failed");
  await answer(admin, "Resume the queue");
  await expect(graph(admin).getByRole("link")).toHaveText([/failed/, /succeeded/]);
});

test("a wide graph pans and zooms, and holds still while its steps change", async ({ demo, admin }) => {
  const gate = demo.gate();
  const rest = Array.from({ length: 12 }, (_, at) => ({ id: `s${at + 1}`, needs: [`s${at}`], run: "true" }));
  const steps = [{ id: "s0", run: `${gate.command}; echo "on $DROVER_SUBJECT_HOST"` }, ...rest];
  const queue = await demo.api<Job>("POST", "/queues", { for_each: { target: "role=db", batch: "2" }, steps });
  await admin.goto(`${demo.url}/queues/${queue.id}`);
  await expect(step(admin, "s0")).toContainText("running 2/2");
  await expect(step(admin, "s12")).not.toBeInViewport();
  const box = async () => (await step(admin, "s0").boundingBox()) ?? { x: NaN, y: NaN, width: NaN };

  const before = await box();
  await admin.mouse.move(before.x + 400, before.y - 8);
  await admin.mouse.down();
  await admin.mouse.move(before.x + 200, before.y - 8, { steps: 4 });
  await admin.mouse.up();
  await expect.poll(async () => (await box()).x).toBeCloseTo(before.x - 200, -1);
  await button(admin, "Zoom in").click();
  await expect.poll(async () => (await box()).width).toBeGreaterThan(before.width);
  await button(admin, "Fit").click();
  for (const id of ["s0", "s12"]) await expect(step(admin, id)).toBeInViewport({ ratio: 0.9 });

  const fitted = await box();
  gate.open();
  await expect(step(admin, "s12")).toContainText("succeeded 2/2");
  expect(await box()).toEqual(fitted);
  await step(admin, "s0").click();
  await link(admin, "db-2: succeeded").click();
  await expect(output(admin, "db-2")).toContainText("on db-2");
});
