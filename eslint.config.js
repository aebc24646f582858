import js from "@eslint/js";
import { defineConfig, globalIgnores } from "eslint/config";
import typescript from "typescript-eslint";

export default defineConfig(
  globalIgnores(["target", ".tools", "test-results"]),
  js.configs.recommended,
  {
    files: ["**/*.ts"],
    extends: [typescript.configs.recommendedTypeChecked],
    languageOptions: { parserOptions: { projectService: true } },
    // Playwright reads a fixture's needs from its first parameter, which may be `{}`.
    rules: { "no-empty-pattern": ["error", { allowObjectPatternsAsParameters: true }] },
  },
  {
    files: ["frontend/public/*.js", "server/assets/*.js"],
    languageOptions: { globals: { document: "readonly", location: "readonly", URL: "readonly", window: "readonly" } },
  },
);
