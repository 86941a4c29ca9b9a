// Serves the page, and stands in for the two parts of Supabase that `belfry dev` lacks:
//
// - Auth. Anyone may sign in under any name, so this listens on loopback only.
// - The REST API, for three writes to one table. Each runs as the user, so the policies decide.
//
// It never reads a row, and no realtime message passes through it.

import { createHash, createHmac } from "node:crypto";
import { once } from "node:events";
import { readFile } from "node:fs/promises";
import { createServer } from "node:http";
import { join, resolve } from "node:path";
import { json } from "node:stream/consumers";
import { parseArgs } from "node:util";

import pg from "pg";

/** @import { IncomingMessage } from "node:http" */
/** @typedef {{ role: string, sub: string, name: string, exp: number }} Claims */
/** @typedef {{ status: number, type?: string, body?: string | Buffer }} Answer */

const MAX_BODY_BYTES = 10_000;
const MAX_NAME_LENGTH = 40;
const TOKEN_SECONDS = 24 * 60 * 60;

const FILES = new Map([
  ["/", ["text/html", "page/index.html"]],
  ["/style.css", ["text/css", "page/style.css"]],
  ["/main.js", ["text/javascript", "page/main.js"]],
  ["/room.js", ["text/javascript", "page/room.js"]],
  ["/todos.js", ["text/javascript", "page/todos.js"]],
  ["/supabase.js", ["text/javascript", "node_modules/@supabase/supabase-js/dist/umd/supabase.js"]],
]);

const { values: flags } = parseArgs({
  options: {
    dir: { type: "string", default: ".belfry" },
    port: { type: "string", default: "4100" },
  },
});
// npm runs this in its own folder, and says in INIT_CWD where the user stands.
const devFile = resolve(process.env.INIT_CWD ?? "", flags.dir, "dev.json");
const dev = JSON.parse(
  await readFile(devFile, "utf8").catch(() =>
    quit(`There is no ${devFile}. Start \`belfry dev\` there, or pass --dir.`),
  ),
);
if (!dev.db_url) quit("`belfry dev` has no database. Install Postgres, and start it again.");

const pool = new pg.Pool({ connectionString: dev.db_url, connectionTimeoutMillis: 5_000 });
pool.on("error", (error) =>
  console.error(`A connection to the database was lost: ${error.message}`),
);
await pool
  .query(await readFile(join(import.meta.dirname, "schema.sql"), "utf8"))
  .catch((error) => quit(`The table cannot be made: ${error.message}. Is \`belfry dev\` running?`));

const server = createServer(async (request, response) => {
  const { status, type, body } = await answer(request).catch((error) =>
    refusal(400, error.message),
  );
  response
    .writeHead(status, { "content-type": `${type ?? "application/json"}; charset=utf-8` })
    .end(body);
});
await once(server.listen(Number(flags.port), "127.0.0.1"), "listening").catch((error) =>
  quit(`${error.message}. Choose another --port.`),
);
const { port } = /** @type {import("node:net").AddressInfo} */ (server.address());
console.log(`Open http://127.0.0.1:${port} in two windows.`);

/** @param {IncomingMessage} request @returns {Promise<Answer>} */
async function answer(request) {
  const { hostname, pathname, searchParams } = new URL(
    `http://${request.headers.host}${request.url}`,
  );
  // Another site could point its own name at loopback, and sign in.
  if (!["127.0.0.1", "localhost"].includes(hostname)) return refusal(403, "Use 127.0.0.1");
  if (pathname === "/session") return signIn(searchParams.get("name") ?? "");
  if (pathname === "/rest/v1/board_todos")
    return write(request, searchParams.get("id")?.replace(/^eq\./, ""));
  const [type, file] = FILES.get(pathname) ?? [];
  if (!file) return refusal(404, "Not found");
  return { status: 200, type, body: await readFile(join(import.meta.dirname, file)) };
}

/** The same name is the same user. @param {string} typed */
function signIn(typed) {
  const name = typed.trim().normalize();
  if (!name || name.length > MAX_NAME_LENGTH)
    return refusal(400, `A name has 1 to ${MAX_NAME_LENGTH} characters`);
  const hash = createHash("sha256").update(name.toLowerCase()).digest("hex");
  const sub = hash.replace(/(.{8})(.{4})(.{4})(.{4})(.{12}).*/, "$1-$2-$3-$4-$5");
  const token = sign({
    role: "authenticated",
    sub,
    name,
    exp: Math.floor(Date.now() / 1000) + TOKEN_SECONDS,
  });
  return {
    status: 200,
    body: JSON.stringify({ url: dev.url, key: dev.anon_key, token, id: sub, name }),
  };
}

/** @param {Claims} claims */
function sign(claims) {
  const parts = [{ alg: "HS256", typ: "JWT" }, claims];
  const signed = parts
    .map((part) => Buffer.from(JSON.stringify(part)).toString("base64url"))
    .join(".");
  return `${signed}.${createHmac("sha256", dev.jwt_secret).update(signed).digest("base64url")}`;
}

/** @param {IncomingMessage} request @param {string | undefined} id @returns {Promise<Answer>} */
async function write(request, id) {
  const { authorization = "", "content-length": length } = request.headers;
  const claims = JSON.parse(
    Buffer.from(authorization.split(".")[1] ?? "", "base64url").toString() || "{}",
  );
  if (authorization !== `Bearer ${sign(claims)}` || claims.exp < Date.now() / 1000) {
    return refusal(401, "Sign in again");
  }
  if (request.method === "DELETE")
    return runAs(claims, "delete from board_todos where id = $1", [id]);

  if (!(Number(length) <= MAX_BODY_BYTES))
    return refusal(413, `A body has at most ${MAX_BODY_BYTES} bytes`);
  const { title, done, shared } = /** @type {Record<string, unknown>} */ (await json(request));
  switch (request.method) {
    case "POST":
      return runAs(claims, "insert into board_todos (title) values ($1)", [title]);
    case "PATCH":
      return runAs(
        claims,
        "update board_todos set done = coalesce($2, done), shared = coalesce($3, shared) where id = $1",
        [id, done, shared],
      );
    default:
      return refusal(405, "Only POST, PATCH and DELETE are served");
  }
}

/** @param {Claims} claims @param {string} statement @param {unknown[]} values @returns {Promise<Answer>} */
async function runAs(claims, statement, values) {
  const client = await pool.connect();
  try {
    await client.query("begin; set local role authenticated");
    await client.query("select set_config('request.jwt.claims', $1, true)", [
      JSON.stringify(claims),
    ]);
    await client.query(statement, values);
    return { status: 204 };
  } finally {
    // After an error, this rolls back.
    await client.query("commit").finally(() => client.release());
  }
}

/** @param {number} status @param {string} message @returns {Answer} */
function refusal(status, message) {
  return { status, body: JSON.stringify({ message }) };
}

/** @param {string} message @returns {never} */
function quit(message) {
  console.error(message);
  process.exit(1);
}
