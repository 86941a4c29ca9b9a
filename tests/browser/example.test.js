// The example, started by its one command, in two windows.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { join } from "node:path";
import { after, before, beforeEach, describe, test } from "node:test";

import { until } from "../js/support/wait.js";
import { MARKUP, assertPresentable, fill, press, shows } from "./support/browser.js";
import { useDev } from "./support/suite.js";

const EXAMPLE = join(import.meta.dirname, "../../examples/board");

/** In a process group of its own, since npm passes no signal on. */
function npmStart(cwd, ...flags) {
  const child = spawn("npm", ["start", "--prefix", EXAMPLE, "--", "--port", "0", ...flags], {
    cwd,
    detached: true,
  });
  const run = {
    output: "",
    closed: once(child, "close"),
    stop: () => process.kill(-child.pid, "SIGKILL"),
  };
  for (const stream of [child.stdout, child.stderr]) {
    stream.setEncoding("utf8").on("data", (text) => (run.output += text));
  }
  return run;
}

describe("the example", () => {
  const { server, browser, sql } = useDev({ postgres: true });
  let example, url;
  before(async () => {
    await until(
      "belfry dev",
      () => server.dbUrl,
      () => server.log,
    );
    example = npmStart(server.directory);
    [url] = await until(
      "its address",
      () => example.output.match(/http:\S+(?= in)/),
      () => example.output,
    );
  });
  after(() => example.stop());
  beforeEach(() => sql("delete from board_todos"));

  const titles = (page) => page.locator("#todos:not([aria-busy]) .title");
  const todo = (page, title) => page.locator("#todos li").filter({ hasText: title });

  async function enter(name) {
    const page = await browser.open(url);
    await fill(page, { "Your name": name });
    await press(page, "Enter");
    await page.locator("#todos:not([aria-busy])").waitFor();
    return page;
  }

  async function add(page, title) {
    await fill(page, { "New to-do": title });
    await press(page, "Add");
    await todo(page, title).waitFor();
  }

  test("shows who is online, and where their cursors are", async () => {
    const [ann, bob] = await Promise.all([enter(MARKUP), enter("Bob")]);
    const online = bob.getByRole("list", { name: "Online" }).getByRole("listitem");
    await shows(online, MARKUP, "Bob");

    const cursor = bob.locator("#cursors span");
    await ann.mouse.move(500, 300);
    let box;
    const hasArrived = async () => (box = await cursor.boundingBox())?.x === 500 && box.y === 300;
    await until("the cursor to arrive", hasArrived, () => box);
    await shows(cursor, MARKUP);

    await ann.close();
    await shows(online, "Bob");
    await shows(cursor);
  });

  test("keeps each list equal to what its user may select, without reading it", async () => {
    const [ann, bob] = await Promise.all([enter("Ann"), enter("Bob")]);
    const reads = [];
    bob.on(
      "request",
      (it) => it.url().includes("/rest/") && it.method() === "GET" && reads.push(it.url()),
    );

    await add(ann, "A secret");
    await add(ann, MARKUP);
    await press(todo(ann, MARKUP), "Share");
    await shows(titles(bob), MARKUP);
    await todo(bob, MARKUP).getByRole("checkbox").click();
    await todo(ann, MARKUP).locator(":checked").waitFor();
    await add(bob, "Bob's own");
    await assertPresentable(bob);

    await bob.reload();
    await shows(titles(bob), MARKUP, "Bob's own");
    await press(todo(ann, MARKUP), "Unshare");
    await shows(titles(bob), "Bob's own");
    await press(todo(ann, "A secret"), "Delete");
    await shows(titles(ann), MARKUP);
    assert.deepEqual(reads, []);
  });

  test("heals a list that changed while its window was cut off", async () => {
    const [writer, reader] = await Promise.all([enter("Cat"), enter("cat")]);
    await add(writer, "Before");
    await shows(titles(reader), "Before");

    await server.configure({ suspend: true });
    await shows(reader.getByRole("alert"), /^Reconnecting/);
    const deleted = writer.waitForResponse(/board_todos/);
    await press(todo(writer, "Before"), "Delete");
    await deleted;
    await fill(writer, { "New to-do": "Meanwhile" });
    await press(writer, "Add");
    await server.configure({ suspend: false });
    await shows(titles(reader), "Meanwhile");
    await shows(reader.getByRole("alert"));
  });

  test("leaves it to the policies who may write", async () => {
    const dan = await enter("Dan");
    await add(dan, "Dan's");
    const id = (await todo(dan, "Dan's").getByRole("checkbox").getAttribute("id")).match(/\d+/);
    const { token } = await (await fetch(`${url}/session?name=Eve`)).json();
    const write = (method, body, bearer = token) =>
      fetch(`${url}/rest/v1/board_todos?id=eq.${id}`, {
        method,
        headers: { authorization: `Bearer ${bearer}` },
        body: JSON.stringify(body),
      });
    await press(todo(dan, "Dan's"), "Share");
    await dan.getByRole("button", { name: "Unshare" }).waitFor();

    assert.match(await (await write("PATCH", { shared: false })).text(), /row-level security/);
    assert.equal((await write("PATCH", { done: true }, `${token}x`)).status, 401);
    await write("DELETE");
    await write("PATCH", { done: true });
    await todo(dan, "Dan's").locator(":checked").waitFor();
  });

  test("says what to do when belfry dev has not run", async () => {
    const run = npmStart(server.directory, "--dir", "elsewhere");
    assert.deepEqual(await run.closed, [1, null]);
    assert.match(run.output, /There is no \S+elsewhere\/dev\.json\. Start `belfry dev`/);
  });
});
