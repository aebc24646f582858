import start from "./dashboard.js";

await start({ module_or_path: new URL("dashboard_bg.wasm", import.meta.url) });
