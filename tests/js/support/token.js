// Tokens as an auth server would issue them.

import { createHmac, randomUUID } from "node:crypto";

const encode = (value) => Buffer.from(JSON.stringify(value)).toString("base64url");

/** The `exp` of a token with at least `seconds` to live. */
export function inSeconds(seconds) {
  return Math.ceil(Date.now() / 1000) + seconds;
}

/** A new user's token, unless `overrides` has other claims. */
export function sign(secret, exp = inSeconds(3600), overrides = {}) {
  const claims = { role: "authenticated", sub: randomUUID(), exp, ...overrides };
  const body = `${encode({ alg: "HS256", typ: "JWT" })}.${encode(claims)}`;
  return `${body}.${createHmac("sha256", secret).update(body).digest("base64url")}`;
}
