import { defineConfig } from "@playwright/test";

import { setting } from "./e2e/browser/processes.js";

export default defineConfig({
  testDir: "e2e/browser",
  outputDir: "test-results",
  reporter: "list",
  forbidOnly: true,
  retries: 0,
  workers: 1,
  // Generous, since they only limit how long a failure takes to show.
  timeout: 120_000,
  expect: { timeout: 30_000 },
  use: {
    actionTimeout: 30_000,
    screenshot: "only-on-failure",
    launchOptions: { executablePath: setting("CHROMIUM", "the path of a Chromium or Chrome program") },
  },
});
