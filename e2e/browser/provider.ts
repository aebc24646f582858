// A real OpenID provider on loopback.

import { generateKeyPairSync, randomUUID } from "node:crypto";
import { once } from "node:events";
import { createServer, type IncomingMessage, type ServerResponse } from "node:http";
import type { AddressInfo } from "node:net";
import { text } from "node:stream/consumers";

import Provider from "oidc-provider";

// The secret has characters that Basic authentication must form-encode.
export const CLIENT = { id: "drover-test", secret: "a secret: with+odd%characters" };
export const SCOPES = "openid profile groups";

// Our own, since the provider's stock page loads a font from the internet.
const LOGIN_PAGE = `<!doctype html><link rel="icon" href="data:,">
<form method="post"><label>Account <input name="account"></label><button>Continue</button></form>`;

export interface IdentityProvider {
  issuer: string;
  /** Claims by subject. They are read at each sign-in. */
  accounts: Map<string, { preferred_username: string; groups: string[] }>;
  stop: () => Promise<void>;
}

export async function startProvider(redirectUri: string): Promise<IdentityProvider> {
  const server = createServer().listen(0, "127.0.0.1");
  await once(server, "listening");
  const issuer = `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
  const accounts: IdentityProvider["accounts"] = new Map();
  const provider = new Provider(issuer, {
    clients: [{ client_id: CLIENT.id, client_secret: CLIENT.secret, redirect_uris: [redirectUri] }],
    pkce: { required: () => true },
    claims: { openid: ["sub"], profile: ["preferred_username"], groups: ["groups"] },
    findAccount: (_, sub) => ({ accountId: sub, claims: () => ({ sub, ...accounts.get(sub) }) }),
    features: { devInteractions: { enabled: false } },
    jwks: { keys: [generateKeyPairSync("rsa", { modulusLength: 2048 }).privateKey.export({ format: "jwk" })] },
    cookies: { keys: [randomUUID()] },
    ttl: { AccessToken: 600, Grant: 600, IdToken: 600, Interaction: 600, Session: 600 },
  });

  const logIn = async (request: IncomingMessage, response: ServerResponse) => {
    if (request.method === "GET") return void response.setHeader("content-type", "text/html").end(LOGIN_PAGE);
    const accountId = new URLSearchParams(await text(request)).get("account") ?? "";
    const grant = new provider.Grant({ accountId, clientId: CLIENT.id });
    grant.addOIDCScope(SCOPES);
    await provider.interactionFinished(request, response, { login: { accountId }, consent: { grantId: await grant.save() } });
  };
  const serve = provider.callback();
  server.on("request", (request: IncomingMessage, response: ServerResponse) => {
    void (request.url?.startsWith("/interaction/") ? logIn : serve)(request, response);
  });
  const stop = async () => {
    server.close().closeAllConnections();
    await once(server, "close");
  };
  return { issuer, accounts, stop };
}
